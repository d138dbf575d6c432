"""Which of torch's operations have a kernel for Apple's MPS, by the table from which torch is built."""

import functools
import re
from importlib.resources import files

from torch.utils._python_dispatch import TorchDispatchMode

# The installed torch may have MPS kernels for these, but 2.11, the oldest that we support, has none.
_LATER = re.compile(
    r"grid_sampler_[23]d_backward|_upsample_bi(linear|cubic)2d_aa_backward|native_group_norm_backward|_cdist_backward"
    r"|index_reduce_?|nonzero_static|_assert_async|lcm_?|mvlgamma|_ctc_loss.*|_compute_linear_combination"
    r"|_linalg_(eigh|svd)|linalg_(lstsq|lu_solve|matrix_exp|qr)|geqrf|_cholesky_solve_helper"
    r"|binomial|poisson|_standard_gamma.*|_sample_dirichlet|_dirichlet_grad"
    r"|take|put_|segment_reduce|_?adaptive_avg_pool3d.*|_?linalg_eig(vals)?|frexp|heaviside_?|logit_|logspace|_int_mm"
    r"|special_(airy_ai|laguerre_polynomial_l|legendre_polynomial_p)|record_stream|_fused_sdp_choice"
    r"|_scaled_(dot_product_efficient_attention.*|grouped_mm_v2|mm_v2)"
)


@functools.cache
def _entries():
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = re.sub(r"(?m)#.*$", "", table).split("\n- func: ")[1:]
    return {entry.partition("(")[0]: entry for entry in entries}


@functools.cache
def runs_on_mps(name):
    """Tell whether an operation, such as `add.Tensor`, has an MPS kernel or is made of others."""
    entry = _entries().get(name)
    if entry is None:  # it is not a tensor operation, or it is generated from one
        return True
    if _LATER.fullmatch(name.partition(".")[0]):
        return False
    keys = re.findall(r"\w+", " ".join(re.findall(r"(?m)^    ([\w, ]+):", entry)))
    if any(key == "MPS" or key.startswith("Composite") for key in keys):
        return True
    if delegate := re.search(r"structured_delegate: (\S+)", entry):
        return runs_on_mps(delegate[1])
    return not keys


class MpsOperations(TorchDispatchMode):
    """Refuses the operations that MPS would."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not runs_on_mps(name := func.name().removeprefix("aten::")):
            raise NotImplementedError(f"MPS has no {name}")
        return func(*args, **(kwargs or {}))
