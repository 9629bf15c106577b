"""Instructions as data: the thread-value layouts of MMA and copy instructions."""

from pycute.atoms.catalog import copy_atom, find_atoms, mma_atom
from pycute.atoms.mma_families import wgmma_atom
from pycute.atoms.records import CopyAtom, MmaAtom
from pycute.atoms.shared_layouts import gmma_atom

__all__ = ["CopyAtom", "MmaAtom", "copy_atom", "find_atoms", "gmma_atom", "mma_atom", "wgmma_atom"]
