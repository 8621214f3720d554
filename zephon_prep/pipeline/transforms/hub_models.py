"""Track the Hugging Face repositories that the user's code loads by a branch or a tag, which can move.

The recipe cannot cover them, since the driver does not run that code. So each receipt records the commits that its
task used. They are found in the Hub cache, where huggingface_hub opens refs/NAME for any revision but a commit.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from zephon_prep.catalog.records import Receipt
from zephon_prep.errors import PrepError

_REF_PATH = re.compile(r"/(?:models|datasets)--([^/]+)/refs/(.+)(?<!\.tmp)$")


class HubCommitRecorder:
    def __init__(self) -> None:
        self.commits: dict[str, str] = {}  # by owner/name@revision
        self._unread_paths: list[tuple[str, str]] = []

    def add_path(self, path: str) -> None:
        """Note a file that is about to be opened or replaced."""
        if match := _REF_PATH.search(path):
            self._unread_paths.append((f"{match[1].replace('--', '/')}@{match[2]}", path))

    def read_commits(self) -> None:
        while self._unread_paths:
            name, path = self._unread_paths.pop()
            with suppress(OSError):  # a revision that is not cached
                self.commits[name] = Path(path).read_text().strip()


def check_hub_commits(receipts: Iterable[Receipt]) -> None:
    """Raise PrepError if `receipts` were made with different commits of one repository."""
    for name, commits in _group_commits(receipts).items():
        if len(commits) > 1:
            raise PrepError(
                f"the Hub repository {name} has changed: some rows were made with commit {commits[0]}, and others with "
                f'{commits[1]}. Pin one in the code with revision="COMMIT", or run `build` with --rebuild.'
            )


def describe_hub_commits(receipts: Iterable[Receipt]) -> list[str]:
    """Return a warning for each repository that can change without the dataset being converted again."""
    return [
        f"the rows were made with {name} at commit {commits[0]}. A newer commit does not convert them again, and stops "
        f'the next update. Pin it in the code with revision="{commits[0]}".'
        for name, commits in _group_commits(receipts).items()
    ]


def _group_commits(receipts: Iterable[Receipt]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name, commit in dict.fromkeys(item for receipt in receipts for item in receipt.hub_commits.items()):
        grouped.setdefault(name, []).append(commit)
    return grouped
