"""Real training under each framework: every run and every resume sees the batches of a plain Loader."""

import os
import re
import socket
import subprocess
import sys
from importlib import import_module
from itertools import chain
from pathlib import Path

import pytest

from tests.support.servers import find_free_port, kill_tree
from tests.trainers import task
from zephon_prep import UsageError

ROOT = Path(__file__).parents[2]
FRAMEWORKS = ["lightning", "fabric", "accelerate", "transformers"]
TOTAL_STEPS = task.EPOCHS * task.STEPS_PER_EPOCH
pytestmark = pytest.mark.filterwarnings("ignore")


def train(framework, *arguments, **settings):
    import_module(f"tests.trainers.with_{framework}").train(*arguments, **settings)


def launch(framework, scenarios, ranks):
    """Run the framework's script in one process for each environment in `ranks`."""
    command = [sys.executable, "-m", f"tests.trainers.with_{framework}", *map(str, chain(*scenarios))]
    shared = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    processes = [subprocess.Popen(command, cwd=ROOT, env=shared | environment) for environment in ranks]
    try:
        assert [process.wait(400) for process in processes] == [0] * len(ranks)
    finally:
        for process in processes:
            kill_tree(process)


def get_torchrun_environments():
    group = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    return [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def assert_run(output_directory, first_step, uninterrupted_directory=None):
    batches, _ = task.make_loaders()
    expected = [task.get_ids(batch) for _ in range(task.EPOCHS) for batch in batches]
    assert task.read_records(output_directory, "train") == expected[first_step:]
    val_ids = list(chain(*task.read_records(output_directory, "val")))
    evaluation_count = len(val_ids) // task.VAL_ROWS
    assert val_ids == list(range(task.VAL_ROWS)) * evaluation_count
    assert evaluation_count >= task.EPOCHS - first_step // task.STEPS_PER_EPOCH
    if uninterrupted_directory:
        [weights], [uninterrupted] = (
            task.read_records(path, "weights") for path in (output_directory, uninterrupted_directory)
        )
        assert weights == pytest.approx(uninterrupted, abs=1e-5)


@pytest.fixture(autouse=True)
def restore_environment():
    """The frameworks export their settings."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_resume_from_any_checkpoint_equals_the_uninterrupted_run(framework, tmp_path):
    train(framework, uninterrupted := tmp_path / "uninterrupted")
    assert_run(uninterrupted, 0)
    first_steps = {f"step-{step}": step for step in range(1, TOTAL_STEPS)}
    first_steps |= {f"epoch-{epoch}": epoch * task.STEPS_PER_EPOCH for epoch in range(1, task.EPOCHS)}
    for name, first_step in first_steps.items():
        train(framework, tmp_path / name, str(uninterrupted / name))
        assert_run(tmp_path / name, first_step, uninterrupted)


@pytest.mark.timeout(500)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_processes_share_each_batch_and_resume_on_either_world_size(framework, tmp_path):
    train(framework, one := tmp_path / "one")
    two = tmp_path / "two"
    resumes = {"middle": (two / "step-4", 4), "end": (two / "epoch-1", 3), "from-one": (one / "step-5", 5)}
    scenarios = [(two, ""), *((tmp_path / name, checkpoint) for name, (checkpoint, _) in resumes.items())]
    launch(framework, scenarios, [{"STRATEGY": "ddp"}] if framework == "lightning" else get_torchrun_environments())
    assert len(list(two.glob("train-*"))) == 2
    assert_run(two, 0, one)
    for name, (_, first_step) in resumes.items():
        assert_run(tmp_path / name, first_step, one)
    train(framework, tmp_path / "from-two", str(two / "step-2"))
    assert_run(tmp_path / "from-two", 2, one)


@pytest.mark.timeout(500)
def test_a_loader_created_before_ddp_spawn_gives_each_rank_its_own_rows(tmp_path):
    launch("lightning", [(tmp_path, "")], [{"STRATEGY": "ddp_spawn"}])
    assert len(list(tmp_path.glob("train-*"))) == 2
    assert_run(tmp_path, 0)


def test_lightning_resumes_a_run_that_max_steps_ended_in_mid_epoch(tmp_path):
    train("lightning", tmp_path / "first", max_steps=4)
    train("lightning", tmp_path / "first", str(tmp_path / "first" / "epoch-2"), max_steps=TOTAL_STEPS, max_epochs=-1)
    batches, _ = task.make_loaders()
    assert task.read_records(tmp_path / "first", "train") == [task.get_ids(one) for _ in range(3) for one in batches]


@pytest.mark.parametrize(("name", "first_step"), [("step-1", 1), ("epoch-1", 2)])
def test_lightning_resumes_epochs_that_limit_train_batches_shortens(name, first_step, tmp_path):
    train("lightning", uninterrupted := tmp_path / "uninterrupted", limit_train_batches=2)
    train("lightning", tmp_path / "resumed", str(uninterrupted / name), limit_train_batches=2)
    assert task.read_records(tmp_path / "resumed", "train") == task.read_records(uninterrupted, "train")[first_step:]


def test_transformers_resumes_with_accumulation_and_refuses_a_changed_one(tmp_path):
    train("transformers", tmp_path / "uninterrupted", gradient_accumulation_steps=2)
    checkpoint = str(tmp_path / "uninterrupted" / "step-3")
    train("transformers", tmp_path / "resumed", checkpoint, gradient_accumulation_steps=2)
    assert_run(tmp_path / "resumed", 5, tmp_path / "uninterrupted")
    with pytest.raises(UsageError, match="Keep gradient_accumulation_steps"):
        train("transformers", tmp_path / "changed", checkpoint)


@pytest.mark.parametrize("title", ["Lightning's Trainer", "Fabric", "transformers' Trainer", "Accelerate"])
def test_the_manuals_recipe_trains(title, tmp_path, monkeypatch):
    from tests.trainers.with_lightning import Module

    monkeypatch.chdir(tmp_path)
    code = re.search(rf"## {title}\n.*?```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text(), re.DOTALL)[1]
    module, (train_batches, val_batches) = Module(tmp_path), task.make_loaders()
    model, initial_weights = module.model, module.model.lm_head.weight.detach().clone()
    optimizer = module.configure_optimizers()
    exec(code, {"create_training_objects": lambda: (model, optimizer, train_batches, val_batches)})
    assert not model.lm_head.weight.equal(initial_weights)
    assert train_batches.epoch * len(train_batches) + train_batches.step == TOTAL_STEPS
