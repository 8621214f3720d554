"""A model transform: scores each document's relevance to a topic, and keeps the relevant ones.

    pip install torch transformers
    zephon-prep build data/ --out dataset/ --transform jobs/topic_classifier.py:TopicClassifier --batch-rows 32

Add `--task-gpus 1` to run it on GPUs. The model has 23 million parameters. A quality classifier with one output loads
in the same way, and takes the text without TOPIC.
"""

import pyarrow as pa
import pyarrow.compute as pc
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
REVISION = "233902d25c440f23af6f7d6e94d2946bac0bee0a"  # pinned, so that the code determines the scores
TOPIC = "What crosses a river?"
MIN_RELEVANCE = -5.0  # a logit; unrelated text scores about -11
MAX_TOKENS = 128
MAX_CHARACTERS = 16 * MAX_TOKENS  # the tokenizer would read the whole document before it truncates


class TopicClassifier:
    def __init__(self):
        """Runs once in each worker, which sees only its own GPU."""
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL, revision=REVISION).to(self.device)

    def __call__(self, batch, context):
        batch = self.add_relevance(batch)
        return context.filter_rows(batch, pc.greater_equal(batch["relevance"], MIN_RELEVANCE), "off_topic")

    @torch.inference_mode()
    def add_relevance(self, batch):
        texts = [(text or "")[:MAX_CHARACTERS] for text in batch["text"].to_pylist()]
        inputs = self.tokenizer(
            [TOPIC] * len(texts), texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        logits = self.model(**inputs.to(self.device)).logits[:, 0]
        return batch.append_column("relevance", pa.array(logits.cpu().numpy()))
