// Compiles a function once for each instruction set; the loader picks the best that the CPU has.
// That needs glibc's indirect functions. Elsewhere the compiler's baseline (SSE2, NEON) is used.
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#endif
#endif
#ifndef VECTORISED
#define VECTORISED
#endif
