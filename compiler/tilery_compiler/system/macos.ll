; With posix.ll, the functions of base.py on macOS.

declare ptr @_NSGetEnviron()
declare i64 @clock_gettime_nsec_np(i32)

; CLOCK_MONOTONIC counts whole microseconds here, which is too coarse to time a program.
define i64 @system_now() {
  %now = call i64 @clock_gettime_nsec_np(i32 8)  ; CLOCK_UPTIME_RAW
  ret i64 %now
}

define i64 @system_cores() {
  %count = call i64 @sysconf(i32 58)  ; _SC_NPROCESSORS_ONLN
  ret i64 %count
}

define ptr @system_environment() {
  %place = call ptr @_NSGetEnviron()
  %table = load ptr, ptr %place
  ret ptr %table
}
