"""The surface of a model: depth maps, their fusion into a mesh, and the part of that which is the subject."""
