// Every tuned kernel, as one module.
#include "attention_tiles.cuh"
#include "delta.cuh"
#include "elementwise.cuh"
#include "experts.cuh"
#include "tiers.cuh"
