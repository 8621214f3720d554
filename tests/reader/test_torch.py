import hashlib
import json
import os
import pickle
import socket
import subprocess
import sys
import traceback
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.reader.writers import get_ids, make_memory_dataset, make_numbered_dataset, write_litdata_tokens
from tests.support.servers import find_free_port, kill_tree
from zephon_prep import PrepError, UsageError
from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.torch import TorchLoader

SCRIPT = Path(__file__).parents[2] / "jobs" / "train_ddp.py"
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 3, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=str,
)
def test_workers_change_neither_the_order_nor_the_state(out, options):
    settings = {
        "datasets": make_numbered_dataset(out, [300, 77, 520]),
        "global_batch_size": 24,
        "rank": 1,
        "world_size": 2,
    }
    reference = Loader(**settings, drop_last=False)
    expected = get_ids([*reference, *reference])
    loader = TorchLoader(Loader(**settings, drop_last=False, batch_format="numpy"), **options)
    batches = list(islice(loader, 7))
    state = loader.state_dict()
    assert state["step"] == 7
    list(islice(loader, 4))
    loader.load_state_dict(state)
    batches += [*loader, *loader]
    assert [batch["id"].tolist() for batch in batches] == expected
    assert isinstance(batches[0]["id"], torch.Tensor) and isinstance(batches[0]["text"], list)


def test_tokens_arrive_as_int64_after_the_transform(out):
    dataset = Dataset.from_path("a", write_litdata_tokens(out, np.arange(60_000, 60_400, dtype="u2")[None], 20))
    loader = TorchLoader(Loader(dataset, 4, shuffle=False), lambda blocks: (blocks[:, :-1], blocks[:, 1:]))
    inputs, targets = next(iter(loader))
    assert (inputs.dtype, inputs.shape, int(targets[0, 0])) == (torch.int64, (4, 19), 60_001)


def test_a_failure_in_a_worker_propagates_to_the_loop(out):
    dataset = make_numbered_dataset(out, [50, 50])
    next(out.glob("chunk-1-*")).write_bytes(b"")
    with pytest.raises(PrepError, match="chunk-1-") as failure:
        list(TorchLoader(Loader(dataset, 10), num_workers=2))
    traceback.clear_frames(failure.tb)  # frees torch's iterator now: collected in a cycle, it takes 5 s a worker


@pytest.mark.parametrize("wrap", [lambda loader: loader, TorchLoader], ids=["Loader", "TorchLoader"])
def test_a_loader_inside_workers_would_repeat_rows_and_is_rejected(wrap):
    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            with pytest.raises(UsageError) as raised:
                iter(wrap(Loader(make_memory_dataset([8]), 2)))
            yield str(raised.value)

    messages = list(torch.utils.data.DataLoader(Wrapped(), None, num_workers=2, multiprocessing_context="fork"))
    assert ["TorchLoader" in message for message in messages] == [True, True]


def test_ddp_killed_on_two_processes_resumes_on_one(out, tmp_path):
    from jobs.train_ddp import to_bytes

    reference = Loader(make_numbered_dataset(out, [400] * 4, length=64), 32)
    expected = [hashlib.sha256(to_bytes(batch)).hexdigest()[:16] for batch in [*reference, *reference]]
    command = [sys.executable, SCRIPT, out, tmp_path / "run"]
    environment = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "OMP_NUM_THREADS": "1",
    }
    environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    processes = [
        subprocess.Popen(
            [*command, "--epochs=999"], env=os.environ | environment | {"RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        before = [json.loads(line) for line in islice(processes[0].stdout, 25)]
    finally:
        for process in processes:
            kill_tree(process)
            process.stdout.close()
    after = list(map(json.loads, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()))
    assert [line["batch"] for line in before] == expected[:25]
    resume_index = after[0]["epoch"] * len(reference) + after[0]["step"] - 1
    assert resume_index >= 20 and resume_index % 10 == 0
    assert [line["batch"] for line in after] == expected[resume_index:]


def test_workers_take_a_lambda_in_a_script_without_a_main_guard(out, tmp_path):
    make_numbered_dataset(out, [40])
    (tmp_path / "train.py").write_text(f"""
from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.torch import TorchLoader
loader = Loader(Dataset.from_path("a", {str(out)!r}), 20, shuffle=False)
print(list(TorchLoader(loader, lambda rows: rows[0]["id"], num_workers=2)))
""")
    assert subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True) == "[0, 20]\n"


def test_a_used_loader_with_a_lambda_can_be_pickled_and_follows_its_new_rank(monkeypatch):
    batches = TorchLoader(Loader(make_memory_dataset([8]), 4, shuffle=False), lambda rows: rows[0]["id"])
    assert list(batches) == [0, 4]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(pickle.loads(pickle.dumps(batches))) == list(batches) == [2, 6]


def test_iterating_does_not_advance_the_global_generator():
    before = torch.get_rng_state()
    list(TorchLoader(Loader(make_memory_dataset([8]), 4)))
    assert torch.equal(torch.get_rng_state(), before)
