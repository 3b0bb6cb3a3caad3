; The threads of an exported function. They last for one launch, so a program keeps no state of ours.

%share = type { ptr, i64, i64 }  ; job, this thread's number, the number of threads

declare void @drain(ptr, i64)
declare i1 @system_start(ptr, ptr, ptr)
declare void @system_join(i64)

; Thread n starts threads 2n + 1 and 2n + 2, takes programs until none is left, and waits for them.
define ptr @share(ptr %self) nounwind {
  %left = alloca { %share, i64 }
  %right = alloca { %share, i64 }
  %fields = load %share, ptr %self
  %job = extractvalue %share %fields, 0
  %number = extractvalue %share %fields, 1
  %has_left = call i1 @start(ptr %left, %share %fields, i64 1)
  %has_right = call i1 @start(ptr %right, %share %fields, i64 2)
  call void @drain(ptr %job, i64 %number)
  call void @finish(ptr %left, i1 %has_left)
  call void @finish(ptr %right, i1 %has_right)
  ret ptr null
}

; If the system refuses a thread, the others take its programs.
define internal i1 @start(ptr %child, %share %parent, i64 %side) nounwind {
entry:
  %above = extractvalue %share %parent, 1
  %threads = extractvalue %share %parent, 2
  %twice = mul i64 %above, 2
  %number = add i64 %twice, %side
  %wanted = icmp ult i64 %number, %threads
  br i1 %wanted, label %create, label %none
create:
  %fields = insertvalue %share %parent, i64 %number, 1
  store %share %fields, ptr %child
  %handle = getelementptr %share, ptr %child, i32 1
  %started = call i1 @system_start(ptr %handle, ptr @share, ptr %child)
  ret i1 %started
none:
  ret i1 false
}

define internal void @finish(ptr %child, i1 %started) nounwind {
entry:
  br i1 %started, label %join, label %done
join:
  %place = getelementptr %share, ptr %child, i32 1
  %handle = load i64, ptr %place
  call void @system_join(i64 %handle)
  br label %done
done:
  ret void
}
