// The ways in which native code unwinds through Python frames.

#include <Python.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <atomic>
#include <set>
#include <thread>

static std::atomic<long> destroyed;

struct Guard {
    ~Guard() { destroyed++; }
};

static PyObject *throw_now(PyObject *, PyObject *) { throw 42; }

// The interpreter's state is broken after this, so it reports and exits at once.
static PyObject *catch_and_exit(PyObject *, PyObject *function) {
    try {
        Guard guard;
        PyObject_CallObject(function, nullptr);
    } catch (int value) {
        printf("[%d, %ld]\n", value, destroyed.load());
    }
    fflush(stdout);
    _exit(0);
}

static PyObject *exit_thread(PyObject *, PyObject *) {
    PyEval_SaveThread();
    pthread_exit(nullptr);
}

static PyObject *guarded_thread(PyObject *, PyObject *function) {
#if PY_MINOR_VERSION == 6
    // Only from 3.7 on does the GIL exist from the start.
    PyEval_InitThreads();
#endif
    std::thread thread([function] {
        Guard guard;
        PyGILState_Ensure();
        PyObject_CallObject(function, nullptr);
    });
    Py_BEGIN_ALLOW_THREADS
    thread.join();
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(destroyed);
}

static void *outermost() {
    static void *addresses[1000];
    return addresses[backtrace(addresses, 1000) - 1];
}

static PyObject *outermost_address(PyObject *, PyObject *) { return PyLong_FromVoidPtr(outermost()); }

// Only on x86-64 can a program step through itself.
#ifdef __x86_64__
static void *expected;
static long steps, lost;
static unsigned long long visited[100000];

static void on_step(int, siginfo_t *, void *context) {
    visited[steps++ % 100000] = static_cast<ucontext_t *>(context)->uc_mcontext.gregs[REG_RIP];
    lost += outermost() != expected;
}

// Calls `function` one instruction at a time, with a backtrace at each. Returns how many did not reach
// the start of the stack, and the instructions' addresses.
static PyObject *step_through(PyObject *, PyObject *function) {
    expected = outermost();
    struct sigaction action = {};
    action.sa_sigaction = on_step;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGTRAP, &action, nullptr);
    struct sigaction toggle = action;
    toggle.sa_sigaction = [](int, siginfo_t *, void *context) {
        static_cast<ucontext_t *>(context)->uc_mcontext.gregs[REG_EFL] ^= 0x100;
    };
    sigaction(SIGUSR1, &toggle, nullptr);
    // The C library blocks signals inside raise(), so send it directly.
    syscall(SYS_tgkill, getpid(), syscall(SYS_gettid), SIGUSR1);
    Py_XDECREF(PyObject_CallObject(function, nullptr));
    syscall(SYS_tgkill, getpid(), syscall(SYS_gettid), SIGUSR1);
    PyObject *addresses = PyList_New(0);
    for (auto address : std::set<unsigned long long>(visited, visited + std::min(steps, 100000L))) {
        PyList_Append(addresses, PyLong_FromUnsignedLongLong(address));
    }
    return Py_BuildValue("lN", lost, addresses);
}
#endif

static PyObject *throw_and_catch(PyObject *, PyObject *) {
    try {
        throw 1;
    } catch (int) {
    }
    Py_RETURN_NONE;
}

static PyObject *keep_throwing(PyObject *, PyObject *) {
    std::thread([] {
        for (;;) {
            try {
                throw 1;
            } catch (int) {
            }
        }
    }).detach();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"throw_now", throw_now, METH_NOARGS},
    {"catch_and_exit", catch_and_exit, METH_O},
    {"exit_thread", exit_thread, METH_NOARGS},
    {"guarded_thread", guarded_thread, METH_O},
    {"outermost_address", outermost_address, METH_NOARGS},
#ifdef __x86_64__
    {"step_through", step_through, METH_O},
#endif
    {"throw_and_catch", throw_and_catch, METH_NOARGS},
    {"keep_throwing", keep_throwing, METH_NOARGS},
    {},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "unwinders", nullptr, 0, methods};

PyMODINIT_FUNC PyInit_unwinders() {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
