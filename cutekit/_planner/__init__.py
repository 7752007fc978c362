"""The parts of `cutekit.tma.plan`, in the order in which it uses them.

_inputs and _stages read the arguments; _tiling cuts the tile into pieces; _cute chooses a box as C++ CuTe does; _scheme
turns a box into a descriptor and instructions; _faults decides whether those are right; _repair looks for a box that
is; _plan holds the result; _tensor checks a real tensor against it; _explain and _landing put it into words and
pictures.

The other modes fill a tile row by row, so _rows takes their shared side from a tiled plan. _gather adds rows chosen
by index, and _im2col those of a _convolution, which _explain_im2col describes.
"""
