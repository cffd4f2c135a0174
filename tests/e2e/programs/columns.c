// columns FILE: each rank writes its columns of one table through parallel HDF5. The cells count up from 0.
#include <hdf5.h>

enum { ROWS = 200, COLUMNS = 100 };

int main(int argc, char **argv) {
    int rank, ranks, mine[ROWS][COLUMNS];

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int row = 0; row < ROWS; row++) {
        for (int column = 0; column < COLUMNS; column++) mine[row][column] = (row * ranks + rank) * COLUMNS + column;
    }
    hsize_t whole[] = {ROWS, ranks * COLUMNS}, part[] = {ROWS, COLUMNS}, start[] = {0, rank * COLUMNS};
    hid_t access = H5Pcreate(H5P_FILE_ACCESS), cells = H5Screate_simple(2, whole, NULL);
    H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL);
    hid_t file = H5Fcreate(argv[1], H5F_ACC_TRUNC, H5P_DEFAULT, access);
    hid_t table = H5Dcreate(file, "table", H5T_NATIVE_INT, cells, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
    H5Sselect_hyperslab(cells, H5S_SELECT_SET, start, NULL, part, NULL);
    int failed = H5Dwrite(table, H5T_NATIVE_INT, H5Screate_simple(2, part, NULL), cells, H5P_DEFAULT, mine) < 0;
    failed |= H5Dclose(table) < 0 || H5Fclose(file) < 0;
    MPI_Finalize();
    return failed;
}
