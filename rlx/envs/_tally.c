/* rlx.envs.tally.tally for the usual sound step. Its calls to NumPy take a few percent of a run's
 * time on an environment as cheap as CartPole. Whatever is in doubt here is left to it. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <math.h>
#include <stdbool.h>
#include <string.h>

/* As under CFLAGS=-Ofast. The install goes on without this module. */
#if __FINITE_MATH_ONLY__
#error "with these flags the compiler would drop the checks for NaN"
#endif

/* Positions in the named tuples Step and End of rlx.envs.batch. */
enum { OBSERVATIONS = 0, REWARDS = 1, SCORES = 2, ENDS = 3 };
enum { FINAL_OBSERVATION = 1 };

/* Fails for anything but a contiguous array, and for the NULL of a look-up that has failed. */
static bool borrow(PyObject *object, Py_buffer *array, int flags) {
    return object && PyObject_GetBuffer(object, array, PyBUF_ND | PyBUF_FORMAT | flags) == 0;
}

static bool holds(const Py_buffer *array, const char *format) {
    return strcmp(array->format, format) == 0;
}

/* NumPy names unaligned and byte-swapped numbers with two letters, so they do not pass. */
static bool has_finite_numbers(const Py_buffer *array) {
    bool finite = true;
    if (holds(array, "f"))
        for (size_t i = 0; i < array->len / sizeof(float); i++)
            finite &= isfinite(((const float *)array->buf)[i]) != 0;
    else if (holds(array, "d"))
        for (size_t i = 0; i < array->len / sizeof(double); i++)
            finite &= isfinite(((const double *)array->buf)[i]) != 0;
    else
        finite = strlen(array->format) == 1 && strchr("?bBhHiIlLqQ", array->format[0]);
    return finite;
}

static bool is_finite(PyObject *object) {
    Py_buffer array;
    if (!borrow(object, &array, 0))
        return false;
    bool finite = has_finite_numbers(&array);
    PyBuffer_Release(&array);
    return finite;
}

static bool ends_are_finite(PyObject *ends) {
    Py_ssize_t count = ends ? PyList_Size(ends) : -1;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!is_finite(PyTuple_GetItem(PyList_GetItem(ends, i), FINAL_OBSERVATION)))
            return false;
    return count >= 0;
}

static bool add_if_finite(PyObject *scores, PyObject *totals) {
    Py_buffer from, to;
    bool added = false;
    if (borrow(scores, &from, 0)) {
        if (borrow(totals, &to, PyBUF_WRITABLE)) {
            added = holds(&from, "d") && holds(&to, "d") && from.len == to.len &&
                    has_finite_numbers(&from);
            for (size_t i = 0; added && i < to.len / sizeof(double); i++)
                ((double *)to.buf)[i] += ((const double *)from.buf)[i];
            PyBuffer_Release(&to);
        }
        PyBuffer_Release(&from);
    }
    return added;
}

static PyObject *try_tally(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "try_tally takes a step and the totals");
    PyObject *step = arguments[0], *totals = arguments[1];
    PyObject *rewards = PyTuple_GetItem(step, REWARDS), *scores = PyTuple_GetItem(step, SCORES);
    if (ends_are_finite(PyTuple_GetItem(step, ENDS)) &&
        is_finite(PyTuple_GetItem(step, OBSERVATIONS)) &&
        (rewards == scores || is_finite(rewards)) && add_if_finite(scores, totals))
        Py_RETURN_TRUE;
    PyErr_Clear();
    Py_RETURN_FALSE;
}

static PyMethodDef functions[] = {
    {"try_tally", (PyCFunction)(void (*)(void))try_tally, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_tally", .m_methods = functions};

PyMODINIT_FUNC PyInit__tally(void) { return PyModuleDef_Init(&definition); }
