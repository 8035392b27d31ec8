; The AMD instructions of intrinsics.py and fence.py. Triton can call only functions that take and return scalars.
; Its cache does not look into this file, so give a function another name when you change it.
declare void @llvm.amdgcn.sched.barrier(i32 immarg)
declare <2 x half> @llvm.fma.v2f16(<2 x half>, <2 x half>, <2 x half>)
declare <2 x i16> @llvm.umax.v2i16(<2 x i16>, <2 x i16>)
declare i32 @llvm.amdgcn.cvt.pk.fp8.f32(float, float, i32, i1 immarg)
declare <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32, float, i32 immarg)
declare <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32, float, i32 immarg)

define i32 @vllm_kimi_fence(i32 %unused) alwaysinline convergent {
  call void @llvm.amdgcn.sched.barrier(i32 0)
  ret i32 0
}

; As a shuffle, it becomes a modifier of the instruction that uses it.
define i32 @vllm_kimi_twice(i32 %word) alwaysinline {
  %pair = bitcast i32 %word to <2 x half>
  %twice = shufflevector <2 x half> %pair, <2 x half> poison, <2 x i32> zeroinitializer
  %result = bitcast <2 x half> %twice to i32
  ret i32 %result
}

define i32 @vllm_kimi_fma_pairs(i32 %a, i32 %b, i32 %c) alwaysinline {
  %x = bitcast i32 %a to <2 x half>
  %y = bitcast i32 %b to <2 x half>
  %z = bitcast i32 %c to <2 x half>
  %pair = call <2 x half> @llvm.fma.v2f16(<2 x half> %x, <2 x half> %y, <2 x half> %z)
  %result = bitcast <2 x half> %pair to i32
  ret i32 %result
}

define i32 @vllm_kimi_max_pairs(i32 %a, i32 %b) alwaysinline {
  %x = bitcast i32 %a to <2 x i16>
  %y = bitcast i32 %b to <2 x i16>
  %pair = call <2 x i16> @llvm.umax.v2i16(<2 x i16> %x, <2 x i16> %y)
  %result = bitcast <2 x i16> %pair to i32
  ret i32 %result
}

define i32 @vllm_kimi_to_fp8e4nv(float %a, float %b, float %c, float %d) alwaysinline {
  ; Each conversion keeps half of its target. Overwriting an input spares a register that is cleared first.
  %target = bitcast float %a to i32
  %low = call i32 @llvm.amdgcn.cvt.pk.fp8.f32(float %a, float %b, i32 %target, i1 false)
  %result = call i32 @llvm.amdgcn.cvt.pk.fp8.f32(float %c, float %d, i32 %low, i1 true)
  ret i32 %result
}

; On gfx942 the same instruction gives FNUZ.
define i32 @vllm_kimi_to_fp8e4b8(float %a, float %b, float %c, float %d) alwaysinline {
  %result = call i32 @vllm_kimi_to_fp8e4nv(float %a, float %b, float %c, float %d)
  ret i32 %result
}

; In these two, %byte is a constant, so one of the four conversions is left.
define i32 @vllm_kimi_fp4_to_bf16(i32 %codes, float %scale, i32 %byte) alwaysinline {
  %pair0 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %codes, float %scale, i32 0)
  %pair1 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %codes, float %scale, i32 1)
  %pair2 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %codes, float %scale, i32 2)
  %pair3 = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %codes, float %scale, i32 3)
  %is_odd = trunc i32 %byte to i1
  %is_upper = icmp ugt i32 %byte, 1
  %lower = select i1 %is_odd, <2 x bfloat> %pair1, <2 x bfloat> %pair0
  %upper = select i1 %is_odd, <2 x bfloat> %pair3, <2 x bfloat> %pair2
  %pair = select i1 %is_upper, <2 x bfloat> %upper, <2 x bfloat> %lower
  %result = bitcast <2 x bfloat> %pair to i32
  ret i32 %result
}

define i32 @vllm_kimi_fp4_to_fp16(i32 %codes, float %scale, i32 %byte) alwaysinline {
  %pair0 = call <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32 %codes, float %scale, i32 0)
  %pair1 = call <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32 %codes, float %scale, i32 1)
  %pair2 = call <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32 %codes, float %scale, i32 2)
  %pair3 = call <2 x half> @llvm.amdgcn.cvt.scalef32.pk.f16.fp4(i32 %codes, float %scale, i32 3)
  %is_odd = trunc i32 %byte to i1
  %is_upper = icmp ugt i32 %byte, 1
  %lower = select i1 %is_odd, <2 x half> %pair1, <2 x half> %pair0
  %upper = select i1 %is_odd, <2 x half> %pair3, <2 x half> %pair2
  %pair = select i1 %is_upper, <2 x half> %upper, <2 x half> %lower
  %result = bitcast <2 x half> %pair to i32
  ret i32 %result
}
