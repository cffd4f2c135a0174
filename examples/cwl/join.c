// mpi-join OUTPUT PART...: rank i copies part i to its place in OUTPUT, through MPI-IO.
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    static char block[1 << 20];
    int rank, ranks;
    MPI_File part, output;
    MPI_Offset size, end;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != ranks + 2) {
        fprintf(stderr, "usage: mpi-join OUTPUT PART..., with one rank for each part\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);

    MPI_File_open(MPI_COMM_SELF, argv[2 + rank], MPI_MODE_RDONLY, MPI_INFO_NULL, &part);
    MPI_File_get_size(part, &size);
    MPI_Scan(&size, &end, 1, MPI_OFFSET, MPI_SUM, MPI_COMM_WORLD);
    MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &output);
    // Independent writes: a collective one would pass all bytes to one rank, on one node.
    for (MPI_Offset done = 0; done < size; done += sizeof block) {
        int count = size - done < (MPI_Offset)sizeof block ? (int)(size - done) : (int)sizeof block;
        MPI_File_read_at(part, done, block, count, MPI_BYTE, MPI_STATUS_IGNORE);
        MPI_File_write_at(output, end - size + done, block, count, MPI_BYTE, MPI_STATUS_IGNORE);
    }
    MPI_File_close(&output);
    MPI_File_close(&part);
    MPI_Finalize();
    return 0;
}
