"""The former path of `tree`."""

from nativenn.nn._layers.tree import LayerInfo

Site = LayerInfo
