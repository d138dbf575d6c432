import numpy as np
import pytest

from nerfkit.outputs.scores import psnr, ssim


def test_closed_forms():
    grey, lighter = np.full((16, 16, 3), 102, np.uint8), np.full((16, 16, 3), 153, np.uint8)
    assert psnr(grey, lighter) == psnr(lighter, grey) == pytest.approx(-20 * np.log10(0.2))
    assert ssim(grey, lighter) == pytest.approx((2 * 0.4 * 0.6 + 1e-4) / (0.16 + 0.36 + 1e-4))
    assert (psnr(grey, grey), ssim(grey[:10], grey[:10])) == (100, None)


@pytest.mark.extra("skimage")
@pytest.mark.parametrize("seed", range(3))
def test_ssim_agrees_with_scikit_image(seed):
    from skimage.metrics import structural_similarity

    random = np.random.default_rng(seed)
    truth = random.integers(256, size=(23, 31, 3), dtype=np.uint8)
    render = (truth + random.normal(0, 40, truth.shape)).clip(0, 255).astype(np.uint8)
    options = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False, "channel_axis": 2}
    assert ssim(render, truth) == pytest.approx(structural_similarity(render, truth, **options), abs=1e-6)
