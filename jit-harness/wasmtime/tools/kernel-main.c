// Runs one kernel of bench/ as its case lines say, and prints its result and a hash of the arena.
// `kernels` defines ARENA_BYTES, SETUP and BENCH from those lines, and includes the kernel first.
#include "bench.h"
#include <stdio.h>

static _Alignas(4096) unsigned char arena[ARENA_BYTES];

// Volatile, so that clang cannot specialize the kernel for these arguments.
#define OPAQUE(value) ({ volatile __auto_type opaque = (value); opaque; })
#define MEM(offset) OPAQUE((void *)(arena + (offset)))
#define END(offset) MEM(ARENA_BYTES + (offset))
#define CALL(function, ...) OPAQUE(&function)(__VA_ARGS__)

// A call's value, or 0 for a function that returns nothing.
#define IS_VOID(call) __builtin_types_compatible_p(__typeof__(call), void)
#define RESULT(call) __builtin_choose_expr(IS_VOID(call), ((call), 0), (call))

int main(void) {
  for (unsigned long long i = 0; i < ARENA_BYTES; i++) arena[i] = (i + 1) * 2654435761 >> 24;
  SETUP;
  bench_start();
  __auto_type result = RESULT(BENCH);
  bench_end();

  unsigned long long bits = 0, hash = 0;
  __builtin_memcpy(&bits, &result, sizeof result);
  for (unsigned long i = 0; i < ARENA_BYTES; i += 8) {
    unsigned long long word;
    __builtin_memcpy(&word, arena + i, sizeof word);
    hash = (hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15;
  }
  printf("result %llx, arena %016llx\n", bits, hash);
}
