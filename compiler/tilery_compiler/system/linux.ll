; With posix.ll, the functions of base.py on Linux.

@environ = external global ptr
declare i32 @clock_gettime(i32, ptr)

define i64 @system_now() {
  %moment = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, ptr %moment)  ; CLOCK_MONOTONIC
  %seconds = load i64, ptr %moment
  %second_field = getelementptr i64, ptr %moment, i64 1
  %rest = load i64, ptr %second_field
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

define i64 @system_cores() {
  %count = call i64 @sysconf(i32 84)  ; _SC_NPROCESSORS_ONLN
  ret i64 %count
}

define ptr @system_environment() {
  %table = load ptr, ptr @environ
  ret ptr %table
}
