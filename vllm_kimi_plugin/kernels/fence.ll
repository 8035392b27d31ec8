; For fence.py. Triton can call only functions that return a value, and this intrinsic returns none.
declare void @llvm.amdgcn.sched.barrier(i32 immarg)

define i32 @vllm_kimi_fence(i32 %unused) alwaysinline convergent {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret i32 0
}
