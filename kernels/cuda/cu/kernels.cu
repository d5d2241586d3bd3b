// Every tuned kernel, as one module.
#include "attention.cuh"
#include "experts.cuh"
#include "products.cuh"
