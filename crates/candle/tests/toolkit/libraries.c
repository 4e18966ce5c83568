// Stands for the libraries that candle links besides the driver.

// A candle device makes its cuBLAS and cuRAND handles when it opens, so those calls succeed.
#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(curandCreateGenerator)
SUCCEEDS(curandDestroyGenerator)
SUCCEEDS(curandSetPseudoRandomGeneratorSeed)
SUCCEEDS(curandSetStream)

// `backward` links these. No test multiplies, so they give CUBLAS_STATUS_NOT_SUPPORTED.
#define REFUSES(name) int name(void) { return 15; }
REFUSES(cublasDgemmStridedBatched)
REFUSES(cublasGemmStridedBatchedEx)
