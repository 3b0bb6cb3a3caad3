; The functions of base.py that are the same on Linux and macOS.

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_join(i64, ptr)
declare i64 @pthread_self()
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @sched_yield()
declare i64 @sysconf(i32)
declare i32 @usleep(i32)

define void @system_yield() {
  call i32 @sched_yield()
  ret void
}

define void @system_sleep(i64 %microseconds) {
  %narrow = trunc i64 %microseconds to i32
  call i32 @usleep(i32 %narrow)
  ret void
}

define i64 @system_thread() {
  %thread = call i64 @pthread_self()
  ret i64 %thread
}

define i1 @system_start(ptr %handle, ptr %run, ptr %argument) {
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr %run, ptr %argument)
  %started = icmp eq i32 %error, 0
  ret i1 %started
}

define void @system_join(i64 %handle) {
  call i32 @pthread_join(i64 %handle, ptr null)
  ret void
}

define ptr @system_local(i64 %key) {
  %value = call ptr @pthread_getspecific(i64 %key)
  ret ptr %value
}

define void @system_set_local(i64 %key, ptr %value) {
  call i32 @pthread_setspecific(i64 %key, ptr %value)
  ret void
}
