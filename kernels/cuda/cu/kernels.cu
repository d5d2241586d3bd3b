// Every tuned kernel, as one module.
#include "attention.cuh"
#include "products.cuh"
