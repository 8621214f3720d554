"""Fail a build whose rows are longer than a block, unless --overlong says what to do with them."""

from collections.abc import Collection

from zephon_prep.catalog.accounting import OVERLONG
from zephon_prep.catalog.records import Receipt
from zephon_prep.errors import PrepError, format_count
from zephon_prep.options.tokens import TokenOptions


def check_overlong_rows(options: TokenOptions, receipts: Collection[Receipt]) -> None:
    """Raise PrepError with the total of `receipts`, which are those of all splits."""
    overlong_count = sum(receipt.removed.get(OVERLONG, 0) for receipt in receipts)
    if overlong_count and not options.overlong:
        total = overlong_count + sum(receipt.tokens.documents for receipt in receipts if receipt.tokens)
        raise PrepError(
            f"{overlong_count:,} of {format_count(total, 'conversation' if options.is_chat else 'document')} "
            f"{'is' if overlong_count == 1 else 'are'} longer than a block of {options.block_size:,} tokens. "
            "Raise --block-size, or pass --overlong drop or --overlong truncate."
        )
