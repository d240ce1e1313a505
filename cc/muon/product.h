// One matrix product, by panels of rows. product.cc is compiled once per instruction set.
#ifndef TF_OPTIM_MUON_PRODUCT_H_
#define TF_OPTIM_MUON_PRODUCT_H_

#include <cstdint>

namespace tf_optim {

// c = a * b, where all are dense and row-major, and c overlaps neither.
struct Product {
  enum Form {
    kGeneral,
    kSymmetricOfRows,     // b is stored transposed, and c is known to be symmetric
    kSymmetricOfColumns,  // the same, but it is a that is stored transposed
  };

  Form form;
  const float *a, *b;
  float* c;
  int64_t rows, columns, depth;
};

// Writes rows [first, last) of c. Of a symmetric c it writes their part up to the diagonal, and the
// mirror image of that.
using MultiplyRows = void(const Product& product, int64_t first, int64_t last);

namespace baseline {
MultiplyRows Multiply;
}
namespace avx2 {
MultiplyRows Multiply;
}
namespace avx512 {
MultiplyRows Multiply;
}

}  // namespace tf_optim

#endif  // TF_OPTIM_MUON_PRODUCT_H_
