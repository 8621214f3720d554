"""What a user of datasets and TRL runs to pack conversations: SOURCES OUT MODEL [TEMPLATE]"""

import os
import sys
from pathlib import Path

BLOCK_SIZE = 2048
PROCESS_COUNT = 2


def pack_with_trl(sources, out, model, template=None):
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
    from datasets import load_dataset
    from transformers import AutoTokenizer
    from trl import pack_dataset

    tokenizer, template = AutoTokenizer.from_pretrained(model), template and Path(template).read_text()

    def tokenize_rows(rows):
        """Computes no mask, which transformers can do only with generation tags."""
        return {"input_ids": tokenizer.apply_chat_template(rows["messages"], chat_template=template)["input_ids"]}

    files = sorted(map(str, Path(sources).iterdir()))
    dataset = load_dataset("json", data_files=files, split="train", cache_dir=f"{out}/cache", num_proc=PROCESS_COUNT)
    dataset = dataset.map(tokenize_rows, batched=True, num_proc=PROCESS_COUNT, remove_columns=dataset.column_names)
    packed = pack_dataset(dataset, BLOCK_SIZE, map_kwargs={"num_proc": PROCESS_COUNT})
    Path(out, "row_count").write_text(str(len(packed)))  # the rows are already stored, in the cache


if __name__ == "__main__":
    pack_with_trl(*sys.argv[1:])
