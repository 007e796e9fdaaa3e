"""Layers and modules: settings that own no tensors, and how they are traced."""
