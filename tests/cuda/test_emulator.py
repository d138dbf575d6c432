"""The PTX emulator itself: it gets correct kernels right, and catches wrong ones."""

import numpy as np
import pytest

pytestmark = [pytest.mark.ptx, pytest.mark.extra("triton")]


@pytest.fixture(params=[86, 90], ids="sm_{}".format)
def launch(request, in_emulator):
    """Launches one of `small_kernels` by name."""

    def run(name, grid, **arguments):
        from tests.cuda import small_kernels

        return in_emulator(request.param, small_kernels.launch, name, grid, arguments)

    return run


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def blocks_for_count(arguments):
    return (-(-arguments["count"] // arguments["BLOCK"]),)


@pytest.mark.parametrize(("grid", "options"), [((3,), {}), (blocks_for_count, {"BLOCK": 64, "num_warps": 2})])
def test_masked_loads_and_stores(launch, grid, options):
    source = normal(300)
    after = launch("scale", grid, source=source, target=0 * source, count=300, factor=-0.5, **options)
    assert np.array_equal(after.target, -0.5 * source)
    assert after.counts["launches"] == 1 and after.counts["st"] > 0
    assert not after.notes and not after.unwritten_registers


def test_a_product_on_the_tensor_cores(launch):
    left, right = normal(2, 64, 64, dtype=np.float16)
    after = launch("multiply", (1,), left=left, right=right, target=np.zeros((64, 64), np.float32))
    np.testing.assert_allclose(after.target, left.astype(float) @ right.astype(float), atol=1e-4, rtol=1e-4)
    assert after.counts["mma"] + after.counts["wgmma"] > 0
    assert not after.notes and not after.unwritten_registers


def test_atomics_take_turns(launch):
    after = launch("take_tickets", (4, 3, 2), counter=np.zeros(1, np.int32), tickets=np.zeros(24, np.int32))
    assert after.counter == 24 and sorted(after.tickets) == list(range(24))
    assert not after.notes


def test_a_load_out_of_bounds_is_caught(launch):
    from tests.cuda.ptx import Fault

    with pytest.raises(Fault, match="read out of bounds"):
        launch("scale", (3,), source=normal(299), target=normal(300), count=300, factor=2.0)


def test_a_race_is_caught(launch):
    values = normal(128)
    after = launch("reverse", (1,), values=values, BARRIER=True)
    assert np.array_equal(after.values, values[::-1]) and not after.notes
    after = launch("reverse", (1,), values=values, BARRIER=False)
    assert any(note.endswith("global write-after-read race") for note in after.notes)


def test_an_unknown_instruction_is_named(launch):
    from tests.cuda.ptx import UnknownInstruction

    with pytest.raises(UnknownInstruction, match=r"brev\.b32"):
        launch("reverse_bits", (1,), values=np.ones(1, np.int32))


def test_an_unwritten_register_is_found_in_a_listing_for_sm_90():
    from tests.cuda.ptx.machine_code import unwritten_reads

    listing = "/*0000*/ ULDC.64 UR4, c[0x0][0x208] ;\n/*0010*/ UIADD3 UR6, UR5, UR13, URZ ;"
    assert [line.split()[0] for line in unwritten_reads(listing)] == ["UR13"]
