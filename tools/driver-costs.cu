// Measures on one GPU the costs that the simulator needs, without gpuferry. docs/hardware.md has the results.
//
//   nvcc -O2 -arch=native -o driver-costs tools/driver-costs.cu -lcuda && ./driver-costs

#include <cuda.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

#define CHECK(call)                                          \
    if (int code = call) {                                   \
        fprintf(stderr, "%s gave error %d\n", #call, code);  \
        exit(1);                                             \
    }

using Work = std::function<void()>;

const int CALLS = 200;
const int REPEATS = 15;

struct LongArguments {
    char bytes[4000];
};

__global__ void nothing() {}
__global__ void nothing_with(LongArguments) {}

// Holds its stream until the host has queued what is to be timed.
__global__ void gate(volatile int *is_open) {
    while (!*is_open) {}
}

enum Access { READ, IDLE_FENCE, STORE_AND_FENCE };

__global__ void repeat(Access access, volatile unsigned *words, int count) {
    unsigned index = 0;
    for (int step = 0; step < count; step++) {
        // The words are zero, so each read depends on the last.
        if (access == READ) index = words[index + 32 * (step % 1024)];
        if (access == STORE_AND_FENCE) words[0] = 0;
        if (access != READ) __threadfence_system();
    }
}

__global__ void copy(uint4 *dst, const uint4 *src, size_t count) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) dst[i] = src[i];
}

cudaStream_t stream, other;
cudaEvent_t start, stop, handover;
volatile int *is_open;

double now() { return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

double median(const std::function<double()> &measure) {
    std::vector<double> samples(REPEATS);
    std::generate(samples.begin(), samples.end(), measure);
    std::sort(samples.begin(), samples.end());
    return samples[REPEATS / 2];
}

// In microseconds for each of so many calls.
double host_time(const Work &work, int calls = CALLS) {
    return median([&] {
        CHECK(cudaDeviceSynchronize());
        const double began = now();
        for (int call = 0; call < calls; call++) work();
        return (now() - began) / calls;
    });
}

double gpu_time(const Work &work, int calls = CALLS) {
    work();  // loads its kernel, which would wait for the gate
    CHECK(cudaDeviceSynchronize());
    return median([&] {
        *is_open = 0;
        gate<<<1, 1, 0, stream>>>(is_open);
        CHECK(cudaEventRecord(start, stream));
        for (int call = 0; call < calls; call++) work();
        CHECK(cudaEventRecord(stop, stream));
        *is_open = 1;
        CHECK(cudaDeviceSynchronize());
        float milliseconds;
        CHECK(cudaEventElapsedTime(&milliseconds, start, stop));
        return 1e3 * milliseconds / calls;
    });
}

void report(const char *name, const Work &work) { printf("%-52s host %6.2f us   GPU %6.2f us\n", name, host_time(work), gpu_time(work)); }

void report_in_a_graph(const char *name, const Work &work) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int call = 0; call < CALLS; call++) work();
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph));
    const Work launch = [&] { CHECK(cudaGraphLaunch(executable, stream)); };
    printf("in a graph, %-40s host %6.2f us   GPU %6.2f us\n", name, host_time(launch, 1) / CALLS, gpu_time(launch, 1) / CALLS);
}

void hand_over(cudaStream_t from, cudaStream_t to) {
    CHECK(cuEventRecord(handover, from));
    CHECK(cuStreamWaitEvent(to, handover, 0));
}

int main() {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    const size_t bytes = 64 << 20;
    uint4 *on_host, *on_gpu, *also_on_gpu;
    CHECK(cudaMallocHost((void **)&is_open, sizeof(int)));
    CHECK(cudaMallocHost(&on_host, bytes));
    CHECK(cudaMalloc(&on_gpu, bytes));
    CHECK(cudaMalloc(&also_on_gpu, bytes));
    std::fill_n((char *)on_host, bytes, 0);
    CHECK(cudaMemset(on_gpu, 0, bytes));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    CHECK(cudaEventCreate(&start));
    CHECK(cudaEventCreate(&stop));
    CHECK(cudaEventCreateWithFlags(&handover, cudaEventDisableTiming));

    const auto copy_of = [](void *dst, void *src, size_t length) -> Work {
        return [=] { CHECK(cuMemcpyAsync((CUdeviceptr)dst, (CUdeviceptr)src, length, stream)); };
    };
    const Work launch = [] { nothing<<<1, 32, 0, stream>>>(); };
    const Work launch_long = [] { nothing_with<<<1, 512, 0, stream>>>({}); };
    const Work download = copy_of(on_host, on_gpu, 16);
    const Work there_and_back = [&] {
        launch();
        hand_over(stream, other);
        nothing<<<1, 32, 0, other>>>();
        hand_over(other, stream);
    };
    report("a tiny download", download);
    report("a tiny upload", copy_of(on_gpu, on_host, 16));
    report("a tiny copy within the GPU", copy_of(also_on_gpu, on_gpu, 16));
    report("a launch", launch);
    report("a launch with 4,000 bytes of arguments", launch_long);
    report("a launch and a record", [&] { launch(), cuEventRecord(handover, stream); });
    report("a launch and a tiny download", [&] { launch(), download(); });
    report("two launches, each with a handover between streams", there_and_back);
    printf("%-52s host %6.2f us\n", "a query of an event", host_time([] { cuEventQuery(handover); }));
    printf("%-52s host %6.2f us\n", "a tiny download, and a wait for it", host_time([&] { download(), cuStreamSynchronize(stream); }));
    printf("%-52s host %6.2f us\n", "a launch, and a wait for it", host_time([&] { launch(), cuStreamSynchronize(stream); }));
    report_in_a_graph("a launch", launch);
    report_in_a_graph("a launch with 4,000 bytes of arguments", launch_long);
    report_in_a_graph("a launch and an event node", [&] { launch(), cuEventRecordWithFlags(handover, stream, CU_EVENT_RECORD_EXTERNAL); });
    report_in_a_graph("a tiny download", download);

    const auto report_access = [](const char *name, Access access, void *words) {
        const int count = 4096;
        printf("in a kernel, %-39s %6.2f us\n", name, gpu_time([=] { repeat<<<1, 1, 0, stream>>>(access, (unsigned *)words, count); }, 1) / count);
    };
    report_access("a read of its own memory", READ, on_gpu);
    report_access("a read of the host's", READ, on_host);
    report_access("a fence with no store", IDLE_FENCE, on_gpu);
    report_access("a store to its own memory, and a fence", STORE_AND_FENCE, on_gpu);
    report_access("a store to the host's, and a fence", STORE_AND_FENCE, on_host);

    const auto rate = [&](const Work &work) { return bytes / gpu_time(work, 1) / 1e3; };
    printf("copy engines                  read the host at %5.1f GB/s, and write it at %5.1f\n", rate(copy_of(on_gpu, on_host, bytes)), rate(copy_of(on_host, on_gpu, bytes)));
    for (int blocks : {1, 4, 32}) {
        const auto by_kernel = [&](uint4 *dst, uint4 *src) { return rate([=] { copy<<<blocks, 512, 0, stream>>>(dst, src, bytes / sizeof(uint4)); }); };
        printf("%2d blocks of 512 threads      read the host at %5.1f GB/s, and write it at %5.1f\n", blocks, by_kernel(on_gpu, on_host), by_kernel(on_host, on_gpu));
    }
    const size_t half = bytes / sizeof(uint4) / 2;
    const auto both_ways = [&](const Work &work) { return rate([&] { hand_over(stream, other), work(), hand_over(other, stream); }) / 2; };
    printf("both ways at once, each way:  copy engines %5.1f GB/s\n", both_ways([&] {
        CHECK(cudaMemcpyAsync(on_gpu, on_host, bytes / 2, cudaMemcpyDefault, stream));
        CHECK(cudaMemcpyAsync(on_host + half, also_on_gpu, bytes / 2, cudaMemcpyDefault, other));
    }));
    printf("both ways at once, each way:  kernels      %5.1f GB/s\n", both_ways([&] {
        copy<<<16, 512, 0, stream>>>(on_gpu, on_host, half);
        copy<<<16, 512, 0, other>>>(on_host + half, also_on_gpu, half);
    }));
}
