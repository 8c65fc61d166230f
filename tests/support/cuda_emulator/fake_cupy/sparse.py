"""The fake `cupyx.scipy.sparse.csr_matrix`. Like CuPy's, it has int32 indices and is not SciPy's subclass."""

import numpy as np
import scipy.sparse

from tests.support.cuda_emulator.fake_cupy.array import unwrap_argument, wrap_array


class csr_matrix:
    __module__ = "cupyx.scipy.sparse._csr"
    ndim = 2

    def __init__(self, arg1, shape=None):
        if not scipy.sparse.issparse(arg1):
            arg1 = scipy.sparse.csr_matrix(unwrap_argument(arg1), shape)
        self._set_arrays(arg1.tocsr())

    def _set_arrays(self, host):
        self.data = wrap_array(host.data.copy())
        self.indices, self.indptr = (
            wrap_array(part.astype(np.int32)) for part in (host.indices, host.indptr)
        )
        self.shape, self.dtype = host.shape, host.dtype

    def get(self):
        return scipy.sparse.csr_matrix((self.data.get(), self.indices.get(), self.indptr.get()), self.shape)

    @property
    def has_canonical_format(self):
        return self.get().has_canonical_format

    def tocsr(self):
        return self

    def copy(self):
        return csr_matrix(self.get())

    def sum_duplicates(self):
        host = self.get()
        host.sum_duplicates()
        self._set_arrays(host)
