"""The operators, in the order in which a row passes through them. Dedup and shuffle come between the lists."""

from zephon_prep.pipeline.operators.base import Operator
from zephon_prep.pipeline.operators.chat import CheckConversations, TokenizeChat
from zephon_prep.pipeline.operators.columns import SelectColumns
from zephon_prep.pipeline.operators.conform import ConformSchema
from zephon_prep.pipeline.operators.decontaminate import RemoveContaminatedRows
from zephon_prep.pipeline.operators.drop import DropListedRows
from zephon_prep.pipeline.operators.pack import PackTokens
from zephon_prep.pipeline.operators.partitions import AddPartitionColumns
from zephon_prep.pipeline.operators.split import SplitSourceRows, SplitStoredRows
from zephon_prep.pipeline.operators.sql import EvaluateSql
from zephon_prep.pipeline.operators.tokenize import SelectText, Tokenize
from zephon_prep.pipeline.operators.transform import ApplyTransform

SOURCE_OPERATORS: list[type[Operator]] = [
    AddPartitionColumns,
    DropListedRows,
    SplitSourceRows,
    EvaluateSql,
    SelectColumns,
    ApplyTransform,
    SelectText,
    CheckConversations,
    RemoveContaminatedRows,
    ConformSchema,
    SplitStoredRows,
]
OUTPUT_OPERATORS: list[type[Operator]] = [Tokenize, TokenizeChat, PackTokens]
