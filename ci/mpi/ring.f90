! Uses MPICH's three Fortran bindings, with what they need of the C library: sentinels, attributes and callbacks.
subroutine check(condition)
  logical, intent(in) :: condition
  if (.not. condition) error stop 1
end subroutine

subroutine add(left, right, count, datatype)
  integer :: count, datatype, left(count), right(count)
  right = left + right
end subroutine

subroutine with_include_file()
  include 'mpif.h'
  external add
  integer :: error, ranks, total, operator
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  call MPI_Op_create(add, .true., operator, error)
  total = 2
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, operator, MPI_COMM_WORLD, error)
  call check(total == 2 * ranks)
end subroutine

subroutine with_module()
  use mpi
  integer :: error, key, copy
  integer(MPI_ADDRESS_KIND) :: value
  logical :: is_set, all_are
  call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, is_set, error)
  call check(is_set .and. value >= 32767 .and. value < huge(0))
  call MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, key, 0_MPI_ADDRESS_KIND, error)
  call MPI_Comm_set_attr(MPI_COMM_WORLD, key, 42_MPI_ADDRESS_KIND, error)
  call MPI_Comm_dup(MPI_COMM_WORLD, copy, error)
  call MPI_Comm_get_attr(copy, key, value, is_set, error)
  call MPI_Allreduce(is_set .and. value == 42, all_are, 1, MPI_LOGICAL, MPI_LAND, copy, error)
  call check(all_are)
  call MPI_Comm_free(copy, error)
end subroutine

program ring
  use mpi_f08
  character(MPI_MAX_LIBRARY_VERSION_STRING) :: version
  integer :: rank, ranks, length, next, previous
  double precision :: sent(6), received(3)
  type(MPI_Status) :: status
  type(MPI_Request) :: request
  call MPI_Init()
  call MPI_Get_library_version(version, length)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  next = modulo(rank + 1, ranks)
  previous = modulo(rank - 1, ranks)
  sent = rank
  call MPI_Irecv(received, 3, MPI_DOUBLE_PRECISION, MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, request)
  call MPI_Send(sent(1:6:2), 3, MPI_DOUBLE_PRECISION, next, 1, MPI_COMM_WORLD)
  call MPI_Wait(request, status)
  call check(status%MPI_SOURCE == previous .and. all(received == previous))
  call MPI_Sendrecv(rank, 1, MPI_INTEGER, next, 2, length, 1, MPI_INTEGER, previous, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
  call check(length == previous)
  call with_include_file()
  call with_module()
  call MPI_Finalize()
  if (rank == 0) print '(a)', trim(version)
end program
