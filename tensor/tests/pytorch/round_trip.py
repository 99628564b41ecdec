"""Tensors go from PyTorch to Shardwise and back by DLPack. The argument is the built bridge.rs."""

import ctypes
import sys
import unittest
import weakref
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p, py_object

import numpy
import torch

UNUSED, USED = b"dltensor_versioned", b"used_dltensor_versioned"


def declared(function, result, *arguments):
    function.restype, function.argtypes = result, arguments
    return function


python, bridge = ctypes.pythonapi, ctypes.CDLL(sys.argv.pop())
new_capsule = declared(python.PyCapsule_New, py_object, c_void_p, c_char_p, c_void_p)
pointer_of = declared(python.PyCapsule_GetPointer, c_void_p, py_object, c_char_p)
rename = declared(python.PyCapsule_SetName, c_int, py_object, c_char_p)
take = declared(bridge.take, c_void_p, c_void_p)
lend = declared(bridge.lend, c_void_p, c_void_p)
square = declared(bridge.square, c_void_p, c_void_p)
clear = declared(bridge.clear, c_bool, c_void_p)
release = declared(bridge.release, None, c_void_p)
live_bytes = declared(bridge.live_bytes, c_size_t)


class Ours:
    """A Shardwise tensor, with the two methods that `from_dlpack` asks for."""

    def __init__(self, handle):
        self.handle = handle
        if not handle:
            raise BufferError("Shardwise refused")

    @classmethod
    def of(cls, tensor):
        capsule = tensor.__dlpack__(max_version=(1, 0))
        managed = pointer_of(capsule, UNUSED)
        rename(capsule, USED)
        return cls(take(managed))

    def square(self):
        return Ours(square(self.handle))

    def __dlpack__(self, *, max_version, **_):
        assert max_version[0] == 1
        return new_capsule(lend(self.handle), UNUSED, None)

    def __dlpack_device__(self):
        return 1, 0

    def __del__(self):
        if self.handle:
            release(self.handle)


def watched(dtype):
    """A PyTorch vector, and a reference that dies when PyTorch lets go of its memory."""
    array = numpy.arange(1, 5).astype(dtype)
    return torch.from_numpy(array), weakref.ref(array)


class RoundTrip(unittest.TestCase):
    def test_every_dtype_and_view_keeps_its_address_and_is_computed_on(self):
        floats = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
        for dtype in [*floats, torch.int64, torch.int32, torch.uint32, torch.uint8, torch.bool]:
            whole = (torch.arange(24).reshape(4, 6) % 11).to(dtype)
            for x in [whole, whole.T, whole[1:, 1::2], whole[2, 3], whole[1].expand(3, 6)]:
                with self.subTest(dtype=dtype, shape=x.shape):
                    back = torch.from_dlpack(Ours.of(x))
                    for asked in [torch.Tensor.data_ptr, torch.Tensor.stride, torch.Tensor.tolist]:
                        self.assertEqual(asked(back), asked(x))
                    squares = torch.from_dlpack(Ours.of(x).square())
                    self.assertEqual((back.dtype, squares.dtype), (dtype, dtype))
                    self.assertEqual(squares.tolist(), x.double().square().tolist())

    def test_an_empty_tensor_keeps_its_shape(self):
        self.assertEqual(torch.from_dlpack(Ours.of(torch.ones(0, 3)).square()).shape, (0, 3))

    def test_their_memory_lives_until_its_last_holder_on_either_side_is_gone(self):
        x, memory = watched("float32")
        ours = Ours.of(x)
        del x
        back = torch.from_dlpack(ours)
        del ours
        self.assertIsNotNone(memory())
        self.assertEqual(back.tolist(), [1, 2, 3, 4])
        del back
        self.assertIsNone(memory())

    def test_our_memory_lives_until_pytorch_lets_go(self):
        before = live_bytes()
        view = torch.from_dlpack(Ours.of(torch.full((1000,), 3.0)).square())[10:]
        self.assertEqual((live_bytes() - before, view.sum().item()), (4000, 9 * 990))
        del view
        self.assertEqual(live_bytes(), before)

    def test_a_write_reaches_neither_their_memory_nor_what_they_were_lent(self):
        x = torch.tensor([1.0, 2.0])
        wrapped, computed = Ours.of(x), Ours.of(x).square()
        lent = torch.from_dlpack(computed)
        for ours in [wrapped, computed]:
            self.assertTrue(clear(ours.handle))
            self.assertEqual(torch.from_dlpack(ours).tolist(), [0, 0])
        self.assertEqual((x.tolist(), lent.tolist()), ([1, 2], [1, 4]))

    def test_what_is_lent_is_marked_read_only(self):
        self.assertFalse(numpy.from_dlpack(Ours.of(torch.ones(2)).square()).flags.writeable)

    def test_a_tensor_that_is_refused_is_given_back(self):
        x, memory = watched("complex64")
        self.assertRaises(BufferError, Ours.of, x)
        del x
        self.assertIsNone(memory())


if __name__ == "__main__":
    unittest.main()
