/* Stands for PyTorch's libc10_cuda.so, which holds a lock while it allocates. */

#include <pthread.h>
#include <stddef.h>

int cudaGetDevice(int *), cudaMalloc(void **, size_t), cudaFree(void *);
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int begin_operation(void) { return cudaGetDevice(&(int){0}); }

int allocate(void **address, size_t size) {
    pthread_mutex_lock(&lock);
    int status = begin_operation() ?: cudaMalloc(address, size);
    pthread_mutex_unlock(&lock);
    return status;
}

int release(void *address) { return cudaFree(address); }
