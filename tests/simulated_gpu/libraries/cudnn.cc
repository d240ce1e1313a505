// Only enough of cuDNN for TensorFlow and XLA to start. Its version, 9.99.99, is above any that
// they ask for.
#include <cstddef>

extern "C" {

int cudnnCreate(void** handle) {
  *handle = handle;
  return 0;
}

int cudnnDestroy(void*) { return 0; }
int cudnnSetStream(void*, void*) { return 0; }
size_t cudnnGetVersion() { return 99999; }

// Part 0 is the major version.
int cudnnGetProperty(int part, int* value) {
  *value = part == 0 ? 9 : 99;
  return 0;
}

}  // extern "C"
