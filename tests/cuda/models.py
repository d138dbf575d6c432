"""The built-in models' self-tests, by the models' names."""

import importlib

from nerfkit.models.hashgrid.kernels import backend as hashgrid
from nerfkit.models.hashgrid.kernels.types import TUNED
from nerfkit.models.nerf.field import FieldShape, NerfField
from nerfkit.models.nerf.kernels import backend as nerf
from nerfkit.models.splats.kernels import backend as splats

SELF_TESTS = {
    "hash": hashgrid.SELF_TEST,
    "nerf": nerf.SELF_TEST._replace(sizes=(8, 4)),
    "splat": splats.SELF_TEST,
}
_NETWORK = NerfField(FieldShape(2, 32)).network()


def checks_of(model):
    return importlib.import_module(SELF_TESTS[model].checks).CHECKS


def use_checks(monkeypatch, model, checks):
    monkeypatch.setattr(f"{SELF_TESTS[model].checks}.CHECKS", checks)


def requirements_of(model):
    if model == "splat":
        return splats.requirements()
    if model == "hash":
        return hashgrid.requirements(TUNED)
    return nerf.requirements(_NETWORK, (8, 4), training=True, refines_poses=False)
