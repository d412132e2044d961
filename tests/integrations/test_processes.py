"""Both trainers on two real processes, against a plain loop over the batches of both."""

from runs import torchrun

WORKER = """
import sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/tests"]
import naive, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pcngd.gradients import joint
from tiny_lightning import Classifier, by_step, fit
from tiny_models import bert, loop, trainer, transformers_loop
from torch import distributed

folder = sys.argv[2]

def of_both(steps):
    both = [None, None]
    distributed.all_gather_object(both, steps)
    return [first + second for first, second in zip(*both, strict=True)]

def moved(model, start):
    return naive.flat(model.parameters()) - naive.flat(start.parameters())

options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
options |= {"save_strategy": "steps", "save_steps": 4, "ddp_backend": "gloo"}
for joint.MAX_NUMBERS in (1, 2**28):
    whole = trainer(folder, bert(), **options)
    whole.train()
    steps = of_both(whole.steps)
    assert naive.relative_error(moved(whole.model, bert()), transformers_loop(bert(), steps)) < 1e-10
rows = [row for step in steps[:3] for batch in step for row in batch["input_ids"][:, 0].tolist()]
assert sorted(rows) == list(range(24))
distributed.barrier()
resumed = trainer(folder, bert(), **options)
resumed.train(resume_from_checkpoint=folder + "/checkpoint-4")
assert len(resumed.steps) == 2 and not moved(resumed.model, whole.model).any()

half = trainer(folder, bert().float(), bf16=True, max_steps=1, **options)
half.train()
expected = transformers_loop(bert().float(), of_both(half.steps), bf16=True)
assert naive.relative_error(moved(half.model, bert()), expected) < 0.02

options = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2, "max_epochs": 3}
whole, twin = Classifier(checkpointing=True), Classifier().double()
fit(whole, enable_checkpointing=True, callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1), **options)
steps = of_both(by_step(whole.seen))
assert naive.relative_error(moved(whole, twin), loop(twin, twin, steps)) < 1e-12
assert len(torch.cat([inputs for inputs, _ in steps[0]]).unique(dim=0)) == 24
resumed = Classifier(checkpointing=True).double()
fit(resumed, folder + "/epoch=0.ckpt", **options)
assert len(resumed.seen) == 4 and not moved(resumed, whole).any()
distributed.destroy_process_group()
"""


def test_on_two_processes_both_trainers_take_the_joint_step_and_resume(tmp_path):
    done = torchrun(tmp_path, 2, WORKER, tmp_path)
    assert done.returncode == 0, done.stderr
