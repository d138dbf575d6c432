"""The public functions and classes. `nerfkit` itself exports them."""

from nerfkit.api.camera import Camera
from nerfkit.api.fields import composite, importance_depths, render_field, stratified_depths
from nerfkit.api.runs import Run, fit, load_run
from nerfkit.api.scene import Scene, load_scene
from nerfkit.errors import InputError, RunError
from nerfkit.models.field_model import Model
from nerfkit.rays.batch import RayBatch
from nerfkit.rays.output import RayOutput, Sight

__all__ = [
    "Camera",
    "InputError",
    "Model",
    "RayBatch",
    "RayOutput",
    "Run",
    "RunError",
    "Scene",
    "Sight",
    "composite",
    "fit",
    "importance_depths",
    "load_run",
    "load_scene",
    "render_field",
    "stratified_depths",
]
