"""Ops on the matrices in a tensor's last two axes: diagonals, factorizations and solvers. Also the FFTs."""

from __future__ import annotations

import math
from typing import ClassVar

from metatf.ops.examples import Draft
from metatf.ops.families.base import Axes, Family
from metatf.ops.families.operands import count, decoded, fixed, known, numbers, ranked, require
from metatf.ops.sizes import Sizes


class Diagonals(Family):
    """Ops that take, lay out or keep some diagonals of each matrix."""

    flops_per_element = 0
    moves_elements = True
    least_rank: ClassVar[int] = 2

    @classmethod
    def example(cls, draft: Draft) -> None:
        draft.operand(0, draft.shape(cls.least_rank))
        for position, arg in enumerate(draft.schema.inputs[1:], 1):
            if arg.name == "padding_value":
                draft.scalar(position, 0)
                continue
            options: list[int | list[int]] = [0, 0, 0, 0, 1, -1, 2, *([[-1, 1]] if arg.name == "k" else [])]
            if arg.name in ("num_rows", "num_cols"):
                options = [-1, -1, -1, draft.dims(0)[-1] + 2]
            draft.operand(position, value=draft.random.choice(options))


class DiagonalPart(Diagonals, ops="DiagPart MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3"):
    data = slice(0, 3, 2)

    @decoded
    def is_main(self) -> bool:
        """Whether it takes the main diagonal of square matrices, and nothing else."""
        matrix, *settings = self.inputs
        sizes = ranked(matrix, 2 if self.type == "DiagPart" else None, at_least=2)
        return sizes[-1] == sizes[-2] != 0 and (not settings or numbers(settings[0], None) == [0])

    def shape(self) -> Sizes:
        require(self.is_main and all(padding.sizes == () for padding in self.inputs[2:]))
        return ranked(self.inputs[0])[:-1]


class DiagonalMatrix(Diagonals, ops="Diag MatrixDiag MatrixDiagV2 MatrixDiagV3"):
    data = slice(0, 5, 4)
    least_rank = 1

    @decoded
    def is_square(self) -> bool:
        """Whether it lays each vector on the main diagonal of a square matrix."""
        vector, *settings = self.inputs
        length = ranked(vector, 1 if self.type == "Diag" else None, at_least=1)[-1]
        is_centred = not settings or numbers(settings[0], None) == [0]
        return is_centred and all(numbers(side, 0) in ([-1], [length]) for side in settings[1:3])

    @decoded
    def is_main(self) -> bool:
        """Whether it `is_square`, with zeros off the diagonal."""
        return known(self.is_square) and all(known(padding.fill) == 0 for padding in self.inputs[4:])

    def shape(self) -> Sizes:
        require(self.is_square and all(padding.sizes == () for padding in self.inputs[4:]))
        sizes = ranked(self.inputs[0])
        return (*sizes, sizes[-1])


class BandPart(Diagonals, ops="MatrixBandPart"):
    is_computable = True

    def shape(self) -> Sizes:
        matrix, lower, upper = self.inputs
        require(lower.sizes == upper.sizes == ())
        return ranked(matrix, at_least=2)

    def axis_map(self, axis: int) -> Axes | None:
        return [axis] if axis < len(ranked(self.inputs[0])) - 2 else None


class Factorization(Family):
    """Ops whose work is cubic in the size of each matrix.

    They state no map of axes: without the other matrices of a batch, a singular one would no longer fail.
    """

    cubic_factor: ClassVar[float | None] = None
    """The operations on an n by n matrix, divided by n cubed."""
    needs_square: ClassVar[bool] = True

    def flops(self) -> float:
        return known(self.cubic_factor) * count(self.inputs[0]) * min(fixed(self.inputs[0])[-2:])

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape = draft.shape(2, 3)
        draft.operand(
            0, (*shape[:-1], shape[-2]) if cls.needs_square else shape, is_invertible=cls.needs_square
        )
        if cls.arity == 2:
            draft.operand(1, (*draft.dims(0)[:-1], shape[-1]))


Factorization.register("MatrixSquareRoot")
Factorization.register("Cholesky", cubic_factor=1 / 3)
Factorization.register("LogMatrixDeterminant Lu MatrixDeterminant", cubic_factor=2 / 3)
Factorization.register("MatrixInverse", cubic_factor=2)
Factorization.register("SelfAdjointEigV2", cubic_factor=9)
Factorization.register("Qr", cubic_factor=2, needs_square=False)
Factorization.register("Svd", cubic_factor=21, needs_square=False)


class Solve(Factorization):
    linear_in = (1,)
    substitutions: ClassVar[int] = 1
    """How many triangular systems it solves for each column of the right side."""

    def flops(self) -> float:
        return super().flops() + self.substitutions * fixed(self.inputs[0])[-1] * count(self.outputs[0])


Solve.register("MatrixSolve", cubic_factor=2 / 3, substitutions=2)
Solve.register("MatrixTriangularSolve", cubic_factor=0)


class Fourier(Family, ops="FFT IFFT IRFFT RFFT"):
    signal_rank: ClassVar[int] = 1

    def flops(self) -> float:
        shape = max(fixed(self.inputs[0]), fixed(self.outputs[0]), key=math.prod)
        return 5 * math.prod(shape) * math.log2(max(math.prod(shape[-self.signal_rank :]), 1))


Fourier.register("FFT2D IFFT2D IRFFT2D RFFT2D", signal_rank=2)
Fourier.register("FFT3D IFFT3D IRFFT3D RFFT3D", signal_rank=3)
