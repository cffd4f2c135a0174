// strided FILE independent|collective: the ranks write interleaved blocks through MPI-IO, and each reads all of them.
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

// Several blocks share each page.
enum { BLOCK = 251, BLOCKS = 400 };

int main(int argc, char **argv) {
    int rank, ranks, mine[BLOCKS * BLOCK];
    MPI_File file;
    MPI_Datatype stripes;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    // Each number is its own place in the file.
    for (int i = 0; i < BLOCKS * BLOCK; i++) mine[i] = (i / BLOCK * ranks + rank) * BLOCK + i % BLOCK;
    MPI_Type_vector(BLOCKS, BLOCK, ranks * BLOCK, MPI_INT, &stripes);
    MPI_Type_commit(&stripes);

    MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    MPI_File_set_view(file, rank * BLOCK * sizeof(int), MPI_INT, stripes, "native", MPI_INFO_NULL);
    int collective = strcmp(argv[2], "collective") == 0;
    (collective ? MPI_File_write_all : MPI_File_write)(file, mine, BLOCKS * BLOCK, MPI_INT, MPI_STATUS_IGNORE);
    // The standard's way to see other ranks' writes without opening the file again.
    MPI_File_sync(file);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_File_sync(file);

    int count = ranks * BLOCKS * BLOCK, *all = calloc(count, sizeof(int));
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    MPI_File_read_at(file, 0, all, count, MPI_INT, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) {
        if (all[i] != i) MPI_Abort(MPI_COMM_WORLD, 3);
    }
    MPI_File_close(&file);
    return MPI_Finalize();
}
