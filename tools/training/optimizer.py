"""Optimizers with gradient clipping, whose learning rate is set at every step."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

_MAX_GRADIENT_NORM = 30.0


@dataclass
class NetworkOptimizer:
    """One or more torch optimizers that together update all parameters of `network`."""

    network: nn.Module
    rate_factors: dict[torch.optim.Optimizer, float]
    """Each torch optimizer, and the factor by which it multiplies the learning rate."""
    kernel_matrices: dict[Tensor, Tensor] = field(default_factory=dict)
    """The convolution kernels that are optimized through a 2D view, and those views."""

    def apply_gradients(self, learning_rate: float) -> None:
        """Clip the accumulated gradients, update the parameters at `learning_rate` and clear the gradients."""
        nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        for kernel, matrix in self.kernel_matrices.items():
            if kernel.grad is not None:
                matrix.grad = _view_as_matrix(kernel.grad.contiguous(memory_format=torch.channels_last_3d))
        for optimizer, factor in self.rate_factors.items():
            optimizer.param_groups[0]["lr"] = factor * learning_rate
            optimizer.step()
        self.network.zero_grad()


class BatchedMuon(torch.optim.Muon):
    """torch's Muon with Nesterov momentum and `match_rms_adamw` scaling, in a faster form.

    torch orthogonalizes one matrix at a time in bfloat16, which many CPUs emulate and which costs a GPU hundreds of
    kernel launches. This class batches the matrices of equal shape, and uses float32 on a CPU.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every matrix that has a gradient."""
        settings = self.param_groups[0]
        matrices_by_shape = defaultdict(list)
        for matrix in settings["params"]:
            if matrix.grad is not None:
                matrices_by_shape[matrix.shape].append(matrix)
                if not self.state[matrix]:
                    self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        for shape, matrices in matrices_by_shape.items():
            gradients = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
            torch._foreach_lerp_(momenta, gradients, 1 - settings["momentum"])
            updates = self._orthogonalize(torch.stack(gradients).lerp(torch.stack(momenta), settings["momentum"]))
            torch._foreach_mul_(matrices, 1 - settings["lr"] * settings["weight_decay"])
            torch._foreach_add_(matrices, updates.unbind(), alpha=-settings["lr"] * 0.2 * max(shape) ** 0.5)

    def _orthogonalize(self, matrices: Tensor) -> Tensor:
        """Return the approximately orthogonal factor of each of the (n, rows, columns) `matrices`, by Newton-Schulz."""
        settings = self.param_groups[0]
        a, b, c = settings["ns_coefficients"]
        is_tall = matrices.shape[1] > matrices.shape[2]
        wide = matrices.mT if is_tall else matrices
        wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=settings["eps"])
        wide = wide.bfloat16() if wide.is_cuda else wide
        for _ in range(settings["ns_steps"]):
            gram = wide @ wide.mT
            wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
        return (wide.mT if is_tall else wide).float().contiguous()


def create_adamw(network: nn.Module, weight_decay: float) -> NetworkOptimizer:
    """Return AdamW with `weight_decay` for all parameters of `network`."""
    return NetworkOptimizer(network, {torch.optim.AdamW(network.parameters(), weight_decay=weight_decay): 1})


def create_muon(network: nn.Module) -> NetworkOptimizer:
    """Return Muon for the hidden convolutions of the channels-last `network`, and AdamW for its other parameters."""
    hidden_kernels = [
        module.weight
        for module in network.modules()
        if isinstance(module, nn.Conv3d) and module.bias is None and module.in_channels > 1
    ]
    # torch's Muon accepts only matrices. These views share their memory with the kernels.
    matrices: dict[Tensor, Tensor] = {kernel: _view_as_matrix(kernel.detach()) for kernel in hidden_kernels}
    other_parameters = [parameter for parameter in network.parameters() if parameter not in matrices]
    rate_factors: dict[torch.optim.Optimizer, float] = {
        BatchedMuon(list(matrices.values()), weight_decay=0.03, adjust_lr_fn="match_rms_adamw"): 1,
        torch.optim.AdamW(other_parameters, betas=(0.9, 0.98), weight_decay=0.0): 2,
    }
    return NetworkOptimizer(network, rate_factors, matrices)


def _view_as_matrix(kernel: Tensor) -> Tensor:
    return kernel.permute(0, 2, 3, 4, 1).view(len(kernel), -1)
