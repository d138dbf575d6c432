"""The public functions and classes. `nerfkit` itself exports them, and lists them in its `__all__`."""

from nerfkit.api.camera import Camera
from nerfkit.api.fields import composite, importance_depths, render_field, stratified_depths
from nerfkit.api.runs import Run, fit, load_run
from nerfkit.api.scene import Scene, load_scene
from nerfkit.errors import InputError, RunError
from nerfkit.models.field_model import Model
from nerfkit.rays.batch import RayBatch
from nerfkit.rays.output import RayOutput, Sight
