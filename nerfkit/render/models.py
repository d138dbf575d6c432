"""The kinds of model."""

from nerfkit.config.settings import Settings
from nerfkit.render.classic import ClassicModel
from nerfkit.render.hashgrid import HashModel

Model = ClassicModel | HashModel


def new_model(settings: Settings) -> Model:
    """Untrained. `near` and `far` must have been settled."""
    return HashModel(settings) if settings.model.model == "hash" else ClassicModel(settings)
