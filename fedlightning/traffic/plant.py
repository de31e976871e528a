"""The public name of the simulated plant's writer."""

from fedlightning.synthetic.plant import write_plant

__all__ = ["write_plant"]
