"""`pcngd.backward` and the sampler on two real processes."""

from runs import torchrun

REPLICA = """
import sys, warnings
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/tests"]
import naive, pcngd, pytest, torch
from awkward_models import CLASSES, around, vectors
from pcngd.gradients import joint
from torch.nn.parallel import DistributedDataParallel

warnings.simplefilter("error", UserWarning)
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
rank = torch.distributed.get_rank()
model, inputs = around(torch.nn.PReLU()).double(), vectors(9).double()
targets = torch.tensor([0, 1, 0, 0, 0, 3, 0, 3, 0])
mine = slice(0, 4) if rank == 0 else slice(4, 9)
wrapped = DistributedDataParallel(model, find_unused_parameters=True)
gradients = naive.group_gradients(model, inputs, targets)
rows = torch.stack(list(gradients.values()))

def check(expected, given, targets=targets, **options):
    model.zero_grad()
    result = pcngd.backward(given, inputs[mine], targets[mine], **options)
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-12, options
    return result

weights = lambda groups: groups.sizes * (1 + groups.numbers) / groups.gram.sum(1)
for joint.MAX_NUMBERS in (2**28, 1):
    for given in (wrapped, torch.nn.Sequential(wrapped)):
        for options in ({}, {"chunk_size": 2}, {"chunk_size": 4}, {"num_groups": 5}, {"batch_norm": "approximate"}):
            result = check(naive.normalised_sum(gradients.values()), given, **options)
            torch.testing.assert_close(result.norms[[0, 1, 3]], rows.norm(dim=1) / torch.tensor([6, 1, 2]))
            check((torch.tensor([6, 2, 8]) / (rows @ rows.T).sum(1)) @ rows, given, weights=weights, **options)

# All of the first process's examples are ignored.
rest = naive.group_gradients(model, inputs[4:], targets[4:])
check(naive.normalised_sum(rest.values()), wrapped, targets.masked_fill(torch.arange(9) < 4, -100))

with pytest.raises(ValueError, match="pass the wrapper itself.*synchronise=False"):
    check(None, model)
local_direction = naive.normalised_sum(naive.group_gradients(model, inputs[mine], targets[mine]).values())
for given in (model, wrapped, torch.nn.Sequential(wrapped)):
    check(local_direction, given, synchronise=False)
with pytest.raises(ValueError, match="wrap the whole model"):
    check(None, torch.nn.Sequential(wrapped, torch.nn.Linear(CLASSES, CLASSES)))
with pytest.raises(ValueError, match="num_replicas= and rank=.*num_replicas=1"):
    list(pcngd.ClassBatchSampler(targets, 9))
assert len(list(pcngd.ClassBatchSampler(targets, 9, num_replicas=1))) == 1

# DDP's own backward pass still works.
model.zero_grad()
wrapped(inputs[mine]).sum().backward()
assert naive.relative_error(naive.flat_grad(model), naive.gradient(model(inputs).sum(), model) / 2) < 1e-12
torch.distributed.destroy_process_group()
"""


def test_under_ddp_each_class_is_normalised_over_all_processes_or_a_message_says_why_not(tmp_path):
    done = torchrun(tmp_path, 2, REPLICA)
    assert done.returncode == 0, done.stderr
