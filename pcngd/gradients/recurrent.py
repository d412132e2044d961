"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, step by step. The fused kernels hide their matrix products from autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

State = tuple[Tensor, ...]
# From the input's projection, the state, and the hidden state's weight (transposed) and bias, to the next state.
Cell = Callable[[Tensor, State, Tensor, Tensor | None], State]


@contextmanager
def without_cudnn_recurrence(model: nn.Module) -> Iterator[None]:
    """Within this block, a model with recurrent layers runs on torch's own kernels.

    cuDNN's refuse a backward pass in evaluation mode, and a dropout rate that has been set to zero.
    """
    was_enabled = torch.backends.cudnn.enabled
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    torch.backends.cudnn.enabled = was_enabled and not is_recurrent
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def lstm_cell(from_input: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    input_gate, forget_gate, candidate, output_gate = from_input.addmm(state[0], weight).chunk(4, 1)
    cell = torch.addcmul(forget_gate.sigmoid() * state[1], input_gate.sigmoid(), candidate.contiguous().tanh())
    return output_gate.sigmoid() * cell.tanh(), cell


def gru_cell(from_input: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    from_hidden = state[0] @ weight if bias is None else bias.addmm(state[0], weight)
    sizes = [2 * len(weight), len(weight)]
    input_gates, input_part = from_input.split(sizes, 1)
    hidden_gates, hidden_part = from_hidden.split(sizes, 1)
    reset, update = (input_gates + hidden_gates).sigmoid().chunk(2, 1)
    candidate = torch.addcmul(input_part, reset, hidden_part).tanh()
    return (torch.addcmul(candidate, update, state[0] - candidate),)


def plain_cell(
    activation: Callable[[Tensor], Tensor], from_input: Tensor, state: State, weight: Tensor, bias: Tensor | None
) -> State:
    return (activation(from_input.addmm(state[0], weight)),)


CELLS: dict[Callable[..., object], Cell] = {
    torch.lstm: lstm_cell,
    torch.gru: gru_cell,
    torch.rnn_tanh: partial(plain_cell, torch.tanh),
    torch.rnn_relu: partial(plain_cell, torch.relu),
}
# On a GPU, `nn.LSTMCell` and `nn.GRUCell` hide their biases in the same way.
STEPS = (torch.lstm_cell, torch.gru_cell)


def one_step(
    inputs: Tensor,
    state: Tensor | Sequence[Tensor],
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Tensor | State:
    """Takes the arguments of `torch.lstm_cell` or `torch.gru_cell`, and returns what they return."""
    from_input = F.linear(inputs, input_weight, input_bias)
    if isinstance(state, Tensor):
        return gru_cell(from_input, (state,), hidden_weight.t(), hidden_bias)[0]
    from_input = from_input if hidden_bias is None else from_input + hidden_bias
    return lstm_cell(from_input, tuple(state), hidden_weight.t(), None)


def unrolled(
    cell: Cell,
    inputs: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Takes the arguments of `torch.lstm` and its like for padded sequences, and returns what they return."""
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    parts = [initial] if isinstance(initial, Tensor) else initial
    states = list(zip(*(part.unbind() for part in parts), strict=True))
    sequence = inputs.transpose(0, 1) if batch_first else inputs
    for layer in range(layers):
        if layer and dropout:
            sequence = F.dropout(sequence, dropout, training)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            its_weights = weights[index * each : (index + 1) * each]
            backwards = direction == 1
            output, states[index] = _one_direction(cell, sequence, states[index], its_weights, has_biases, backwards)
            outputs.append(output)
        sequence = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return sequence.transpose(0, 1) if batch_first else sequence, *map(torch.stack, zip(*states, strict=True))


def _one_direction(
    cell: Cell, sequence: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool, backwards: bool
) -> tuple[Tensor, State]:
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    if input_bias is not None and hidden_bias is not None and cell is not gru_cell:
        input_bias = input_bias + hidden_bias  # once, and not at each step
        hidden_bias = None
    projection = weights[-1] if len(weights) % 2 else None
    steps = F.linear(sequence, weights[0], input_bias).unbind()
    hidden_weight = weights[1].t()
    outputs = []
    for from_input in reversed(steps) if backwards else steps:
        state = cell(from_input, state, hidden_weight, hidden_bias)
        if projection is not None:
            state = F.linear(state[0], projection), state[1]
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs), state
