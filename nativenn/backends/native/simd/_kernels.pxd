# The C micro-kernels. simd/kernels.h says what each one does.

from libc.stdint cimport uint8_t, uint64_t


cdef extern from "kernels.h" nogil:
    enum:
        TILE_ROWS
        THIN_TILE_ROWS
        DOT_ROWS
        MAX_WINDOW_TAPS
        BLOCK_LANES
        FLAT_ROWS
        FLAT_COLUMNS
        FEW_TILES
        FEW_DEPTH
        SURVEYED_PIXELS

    ctypedef struct Matrix:
        char* data
        Py_ssize_t stride
        const ptrdiff_t* offsets

    ctypedef struct Epilogue:
        double alpha, beta
        const char* row_bias
        const char* column_bias
        bint relu

    ctypedef struct Span:
        const char* start
        Py_ssize_t size

    ctypedef struct TileRow:
        Matrix a, b, c
        Py_ssize_t rows, columns, depth, panel_stride, term_stride
        Epilogue epilogue
        Span ahead

    ctypedef struct Finish:
        const char* addend
        const char* bias
        double low, high

    ctypedef struct Ahead:
        const char* start
        Py_ssize_t runs, stride, step

    ctypedef struct Panel:
        const char* a
        const char* b
        Matrix c
        const ptrdiff_t* rows
        const ptrdiff_t* terms
        Py_ssize_t count, depth, columns, b_block, b_step
        bint consecutive
        Finish finish
        Ahead ahead

    ctypedef struct DepthwiseRow:
        const char* inputs[3]
        const char* filters
        char* out
        Py_ssize_t channels, width, outputs, stride, before
        bint flipped
        Finish finish

    ctypedef struct Transform:
        char* tile
        char* spectrum
        ptrdiff_t[8] rows, columns
        Py_ssize_t plane, length, tile_block, spectrum_block, ahead
        bint line
        Finish finish
        unsigned skipped

    ctypedef double (*ToSpectrum)(const Transform*) noexcept nogil
    ctypedef ptrdiff_t (*FromSpectrum)(const Transform*) noexcept nogil

    ctypedef struct Spectra:
        const char* inputs
        const char* filters
        char* sums
        Py_ssize_t input_plane, sum_plane, channels
        bint add
        Ahead ahead

    ctypedef struct Winograd:
        Py_ssize_t outputs, kernel
        ToSpectrum input, filter, output_grad
        FromSpectrum output, filter_grad
        void (*few_tiles)(const Spectra*) noexcept nogil

    ctypedef struct Pixels:
        const char* data
        Py_ssize_t rows, columns, channels, stride

    ctypedef struct Tallies:
        char* tops
        char* even_counts
        char* even_sums

    ctypedef struct Spacing:
        char* dense
        char* spaced
        Py_ssize_t dense_stride, spaced_stride, step, rows, columns

    ctypedef struct Window:
        const ptrdiff_t* offsets
        Py_ssize_t count

    ctypedef struct Taps:
        const ptrdiff_t* starts
        const ptrdiff_t* indices
        const char* weights

    ctypedef struct AdamSettings:
        double beta1, beta2, eps, step_size, vel_scale, decay, shrink

    ctypedef struct Dropout:
        uint64_t key, threshold
        double factor

    ctypedef struct Line:
        const char* x
        const char* weight
        Py_ssize_t size
        double mean, inverse, shift, slope
        bint shared

    ctypedef struct Batch:
        const char* x
        const char* dy
        const char* residual
        const char* y
        const char* mean
        const char* scale
        const char* shift
        const char* slope
        Py_ssize_t columns
        double low, high

    ctypedef struct Step:
        char* x
        char* p
        char* y
        char* h
        char* c
        char* saved
        Py_ssize_t units, hidden, part

    ctypedef void (*Stepper)(const Step*) noexcept nogil
    ctypedef void (*Map)(void*, const void*, const void*, const void*, ptrdiff_t) noexcept nogil

    ctypedef struct Function:
        const char* name
        Map map
        bint costly

    ctypedef struct Kernels:
        Py_ssize_t itemsize, lanes, tile_columns
        void (*tile_row)(const TileRow*) noexcept nogil
        void (*panel)(const Panel*) noexcept nogil
        void (*lanewise)(const Panel*) noexcept nogil
        void (*dots)(const TileRow*) noexcept nogil
        void (*depthwise_row)(const DepthwiseRow*) noexcept nogil
        const Winograd* winograd
        double (*capped_sum)(const Pixels*, const void*, double) noexcept nogil
        double (*survey)(void*, const Tallies*, const void*, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*transpose)(const Matrix*, const Matrix*, ptrdiff_t, ptrdiff_t, double) noexcept nogil
        void (*fill)(void*, const void*, ptrdiff_t) noexcept nogil
        void (*gather)(const Spacing*) noexcept nogil
        void (*scatter_add)(const Spacing*) noexcept nogil
        void (*blend)(
            const Matrix*, const Matrix*, const Taps*, ptrdiff_t, ptrdiff_t, ptrdiff_t
        ) noexcept nogil
        void (*window_max)(const Spacing*, const Window*) noexcept nogil
        void (*window_argmax)(const Spacing*, const Window*) noexcept nogil
        void (*window_mean)(const Spacing*, const Window*, double) noexcept nogil
        void (*window_route)(const Spacing*, const Window*, void*) noexcept nogil
        void (*window_credit)(
            const Spacing*, const Window*, void*, ptrdiff_t, ptrdiff_t, bint
        ) noexcept nogil
        double (*sum)(const void*, ptrdiff_t) noexcept nogil
        double (*dot)(const void*, double, const void*, double, ptrdiff_t) noexcept nogil
        double (*distance)(const void*, const void*, ptrdiff_t) noexcept nogil
        double (*largest)(const void*, ptrdiff_t) noexcept nogil
        double (*extreme)(const void*, ptrdiff_t, bint) noexcept nogil
        ptrdiff_t (*find)(const void*, ptrdiff_t, double) noexcept nogil
        void (*column_sums)(double*, const Matrix*, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*column_extremes)(
            void*, const Matrix*, ptrdiff_t, ptrdiff_t, ptrdiff_t, bint
        ) noexcept nogil
        const Function* functions
        Map exp, log1p, add
        double (*exp_below)(void*, const void*, double, ptrdiff_t) noexcept nogil
        void (*dropout)(
            void*, const void*, uint8_t*, ptrdiff_t, const Dropout*, uint64_t
        ) noexcept nogil
        void (*drop_by)(void*, const void*, const uint8_t*, ptrdiff_t, double) noexcept nogil
        void (*score_grads)(
            void*, void*, const void*, ptrdiff_t, double, double, double
        ) noexcept nogil
        void (*deviations)(double*, const Line*, const void*) noexcept nogil
        void (*normalise)(void*, const Line*, const void*) noexcept nogil
        void (*norm_grad)(void*, void*, void*, const Line*, const void*) noexcept nogil
        void (*batch_sums)(
            double*, double*, const double*, const Batch*, ptrdiff_t, ptrdiff_t
        ) noexcept nogil
        void (*batch_normalise)(void*, const Batch*, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*batch_grad)(void*, const Batch*, ptrdiff_t, ptrdiff_t) noexcept nogil
        Stepper steps[2][2]
        void (*adam)(
            void*, const void*, void*, void*, void*, ptrdiff_t, const AdamSettings*
        ) noexcept nogil

    void prefetch "__builtin_prefetch"(const void*) noexcept
    Py_ssize_t row_offset(const Matrix*, Py_ssize_t) noexcept
    Dropout dropout_of(double, uint64_t) noexcept
    unsigned flush_subnormals() noexcept
    void restore_subnormals(unsigned) noexcept
