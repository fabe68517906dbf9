! Rank 1 stops with a failure while its record is still in the run-time library's buffer.
program stop_early
  use mpi
  integer :: error, rank
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  if (rank == 1) then
    open (10, file='stop.out')
    write (10, *) 'kept'
    stop 3
  end if
  call sleep(600)
end program
