// Drives every GPU from one thread, as llama.cpp does: grouped sums in place, with no switch of device.
// It is built against NVIDIA's header, and linked to NVIDIA's library.
#include <cuda_runtime.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_GPUS 8
#define LEN 4099
#define LAYERS 3

static void check(int status, const char *call) {
    if (status) {
        fprintf(stderr, "%s gave %d: %s\n", call, status, ncclGetLastError(NULL));
        exit(1);
    }
}
#define CHECK(call) check(call, #call)

int main(void) {
    static float values[LEN], wanted[LEN];
    float *partials[MOST_GPUS];
    cudaStream_t streams[MOST_GPUS];
    ncclComm_t comms[MOST_GPUS];
    int gpus;
    CHECK(cudaGetDeviceCount(&gpus));
    CHECK(gpus > MOST_GPUS);
    CHECK(ncclCommInitAll(comms, gpus, NULL));
    for (int gpu = 0; gpu < gpus; gpu++) {
        CHECK(cudaSetDevice(gpu));
        CHECK(cudaMalloc((void **)&partials[gpu], sizeof values));
        // One GPU has the null stream, and one the per-thread stream.
        streams[gpu] = gpu == 0 ? NULL : cudaStreamPerThread;
        if (gpu > 1) CHECK(cudaStreamCreate(&streams[gpu]));
        for (int index = 0; index < LEN; index++) wanted[index] += values[index] = rand() % 2001 - 1000;
        CHECK(cudaMemcpy(partials[gpu], values, sizeof values, cudaMemcpyHostToDevice));
    }

    for (int layer = 0; layer < LAYERS; layer++) {
        CHECK(ncclGroupStart());
        for (int gpu = 0; gpu < gpus; gpu++) {
            CHECK(ncclAllReduce(partials[gpu], partials[gpu], LEN, ncclFloat, ncclSum, comms[gpu], streams[gpu]));
        }
        CHECK(ncclGroupEnd());
        for (int index = 0; layer > 0 && index < LEN; index++) wanted[index] *= gpus;
    }

    for (int gpu = 0; gpu < gpus; gpu++) {
        CHECK(cudaSetDevice(gpu));
        CHECK(cudaMemcpyAsync(values, partials[gpu], sizeof values, cudaMemcpyDeviceToHost, streams[gpu]));
        CHECK(cudaStreamSynchronize(streams[gpu]));
        for (int index = 0; index < LEN; index++) CHECK(values[index] != wanted[index]);
        CHECK(ncclCommDestroy(comms[gpu]));
    }
    printf("Every sum is right on %d GPUs.\n", gpus);
    return 0;
}
