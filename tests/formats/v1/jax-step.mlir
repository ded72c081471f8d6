module @jit_step attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<3x32x16xf32> {tf.aliasing_output = 0 : i32}, %arg1: tensor<3x16x32xf32> {tf.aliasing_output = 1 : i32}, %arg2: tensor<8x16xf32>) -> (tensor<3x32x16xf32> {jax.result_info = "result[0]['down']"}, tensor<3x16x32xf32> {jax.result_info = "result[0]['up']"}, tensor<f32> {jax.result_info = "result[1]"}) {
    %0 = stablehlo.slice %arg0 [0:1, 0:32, 0:16] : (tensor<3x32x16xf32>) -> tensor<1x32x16xf32>
    %1 = stablehlo.reshape %0 : (tensor<1x32x16xf32>) -> tensor<32x16xf32>
    %2 = stablehlo.slice %arg1 [0:1, 0:16, 0:32] : (tensor<3x16x32xf32>) -> tensor<1x16x32xf32>
    %3 = stablehlo.reshape %2 : (tensor<1x16x32xf32>) -> tensor<16x32xf32>
    %4 = stablehlo.dot_general %arg2, %3, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
    %5 = stablehlo.tanh %4 : tensor<8x32xf32>
    %6 = stablehlo.dot_general %5, %1, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x32xf32>, tensor<32x16xf32>) -> tensor<8x16xf32>
    %7 = stablehlo.add %arg2, %6 : tensor<8x16xf32>
    %8 = stablehlo.slice %arg0 [1:2, 0:32, 0:16] : (tensor<3x32x16xf32>) -> tensor<1x32x16xf32>
    %9 = stablehlo.reshape %8 : (tensor<1x32x16xf32>) -> tensor<32x16xf32>
    %10 = stablehlo.slice %arg1 [1:2, 0:16, 0:32] : (tensor<3x16x32xf32>) -> tensor<1x16x32xf32>
    %11 = stablehlo.reshape %10 : (tensor<1x16x32xf32>) -> tensor<16x32xf32>
    %12 = stablehlo.dot_general %7, %11, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
    %13 = stablehlo.tanh %12 : tensor<8x32xf32>
    %14 = stablehlo.dot_general %13, %9, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x32xf32>, tensor<32x16xf32>) -> tensor<8x16xf32>
    %15 = stablehlo.add %7, %14 : tensor<8x16xf32>
    %16 = stablehlo.slice %arg0 [2:3, 0:32, 0:16] : (tensor<3x32x16xf32>) -> tensor<1x32x16xf32>
    %17 = stablehlo.reshape %16 : (tensor<1x32x16xf32>) -> tensor<32x16xf32>
    %18 = stablehlo.slice %arg1 [2:3, 0:16, 0:32] : (tensor<3x16x32xf32>) -> tensor<1x16x32xf32>
    %19 = stablehlo.reshape %18 : (tensor<1x16x32xf32>) -> tensor<16x32xf32>
    %20 = stablehlo.dot_general %15, %19, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
    %21 = stablehlo.tanh %20 : tensor<8x32xf32>
    %22 = stablehlo.dot_general %21, %17, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x32xf32>, tensor<32x16xf32>) -> tensor<8x16xf32>
    %23 = stablehlo.add %15, %22 : tensor<8x16xf32>
    %24 = stablehlo.multiply %23, %23 : tensor<8x16xf32>
    %cst = stablehlo.constant dense<2.000000e+00> : tensor<f32>
    %25 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<8x16xf32>
    %26 = stablehlo.multiply %25, %23 : tensor<8x16xf32>
    %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %27 = stablehlo.reduce(%24 init: %cst_0) applies stablehlo.add across dimensions = [0, 1] : (tensor<8x16xf32>, tensor<f32>) -> tensor<f32>
    %cst_1 = stablehlo.constant dense<1.280000e+02> : tensor<f32>
    %28 = stablehlo.divide %27, %cst_1 : tensor<f32>
    %cst_2 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %cst_3 = stablehlo.constant dense<1.280000e+02> : tensor<f32>
    %29 = stablehlo.divide %cst_2, %cst_3 : tensor<f32>
    %30 = stablehlo.broadcast_in_dim %29, dims = [] : (tensor<f32>) -> tensor<8x16xf32>
    %31 = stablehlo.multiply %30, %26 : tensor<8x16xf32>
    %32:4 = stablehlo.optimization_barrier %15, %17, %19, %31 : tensor<8x16xf32>, tensor<32x16xf32>, tensor<16x32xf32>, tensor<8x16xf32>
    %33 = stablehlo.dot_general %32#0, %32#2, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
    %34 = stablehlo.tanh %33 : tensor<8x32xf32>
    %cst_4 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %35 = stablehlo.broadcast_in_dim %cst_4, dims = [] : (tensor<f32>) -> tensor<8x32xf32>
    %36 = stablehlo.subtract %35, %34 : tensor<8x32xf32>
    %37 = stablehlo.dot_general %32#3, %34, contracting_dims = [0] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<8x32xf32>) -> tensor<16x32xf32>
    %38 = stablehlo.transpose %37, dims = [1, 0] : (tensor<16x32xf32>) -> tensor<32x16xf32>
    %39 = stablehlo.dot_general %32#3, %32#1, contracting_dims = [1] x [1], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<32x16xf32>) -> tensor<8x32xf32>
    %40 = stablehlo.multiply %39, %36 : tensor<8x32xf32>
    %41 = stablehlo.multiply %40, %34 : tensor<8x32xf32>
    %42 = stablehlo.add %40, %41 : tensor<8x32xf32>
    %43 = stablehlo.dot_general %42, %32#0, contracting_dims = [0] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x32xf32>, tensor<8x16xf32>) -> tensor<32x16xf32>
    %44 = stablehlo.transpose %43, dims = [1, 0] : (tensor<32x16xf32>) -> tensor<16x32xf32>
    %45 = stablehlo.dot_general %42, %32#2, contracting_dims = [1] x [1], precision = [DEFAULT, DEFAULT] : (tensor<8x32xf32>, tensor<16x32xf32>) -> tensor<8x16xf32>
    %46 = stablehlo.add %32#3, %45 : tensor<8x16xf32>
    %47 = stablehlo.broadcast_in_dim %44, dims = [1, 2] : (tensor<16x32xf32>) -> tensor<1x16x32xf32>
    %cst_5 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %48 = stablehlo.pad %47, %cst_5, low = [2, 0, 0], high = [0, 0, 0], interior = [0, 0, 0] : (tensor<1x16x32xf32>, tensor<f32>) -> tensor<3x16x32xf32>
    %49 = stablehlo.broadcast_in_dim %38, dims = [1, 2] : (tensor<32x16xf32>) -> tensor<1x32x16xf32>
    %cst_6 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %50 = stablehlo.pad %49, %cst_6, low = [2, 0, 0], high = [0, 0, 0], interior = [0, 0, 0] : (tensor<1x32x16xf32>, tensor<f32>) -> tensor<3x32x16xf32>
    %51:4 = stablehlo.optimization_barrier %7, %9, %11, %46 : tensor<8x16xf32>, tensor<32x16xf32>, tensor<16x32xf32>, tensor<8x16xf32>
    %52 = stablehlo.dot_general %51#0, %51#2, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
    %53 = stablehlo.tanh %52 : tensor<8x32xf32>
    %cst_7 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %54 = stablehlo.broadcast_in_dim %cst_7, dims = [] : (tensor<f32>) -> tensor<8x32xf32>
    %55 = stablehlo.subtract %54, %53 : tensor<8x32xf32>
    %56 = stablehlo.dot_general %51#3, %53, contracting_dims = [0] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<8x32xf32>) -> tensor<16x32xf32>
    %57 = stablehlo.transpose %56, dims = [1, 0] : (tensor<16x32xf32>) -> tensor<32x16xf32>
    %58 = stablehlo.dot_general %51#3, %51#1, contracting_dims = [1] x [1], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<32x16xf32>) -> tensor<8x32xf32>
    %59 = stablehlo.multiply %58, %55 : tensor<8x32xf32>
    %60 = stablehlo.multiply %59, %53 : tensor<8x32xf32>
    %61 = stablehlo.add %59, %60 : tensor<8x32xf32>
    %62 = stablehlo.dot_general %61, %51#0, contracting_dims = [0] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x32xf32>, tensor<8x16xf32>) -> tensor<32x16xf32>
    %63 = stablehlo.transpose %62, dims = [1, 0] : (tensor<32x16xf32>) -> tensor<16x32xf32>
    %64 = stablehlo.dot_general %61, %51#2, contracting_dims = [1] x [1], precision = [DEFAULT, DEFAULT] : (tensor<8x32xf32>, tensor<16x32xf32>) -> tensor<8x16xf32>
    %65 = stablehlo.add %51#3, %64 : tensor<8x16xf32>
    %66 = stablehlo.broadcast_in_dim %63, dims = [1, 2] : (tensor<16x32xf32>) -> tensor<1x16x32xf32>
    %cst_8 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %67 = stablehlo.pad %66, %cst_8, low = [1, 0, 0], high = [1, 0, 0], interior = [0, 0, 0] : (tensor<1x16x32xf32>, tensor<f32>) -> tensor<3x16x32xf32>
    %68 = stablehlo.add %48, %67 : tensor<3x16x32xf32>
    %69 = stablehlo.broadcast_in_dim %57, dims = [1, 2] : (tensor<32x16xf32>) -> tensor<1x32x16xf32>
    %cst_9 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %70 = stablehlo.pad %69, %cst_9, low = [1, 0, 0], high = [1, 0, 0], interior = [0, 0, 0] : (tensor<1x32x16xf32>, tensor<f32>) -> tensor<3x32x16xf32>
    %71 = stablehlo.add %50, %70 : tensor<3x32x16xf32>
    %72:4 = stablehlo.optimization_barrier %arg2, %1, %3, %65 : tensor<8x16xf32>, tensor<32x16xf32>, tensor<16x32xf32>, tensor<8x16xf32>
    %73 = stablehlo.dot_general %72#0, %72#2, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
    %74 = stablehlo.tanh %73 : tensor<8x32xf32>
    %cst_10 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %75 = stablehlo.broadcast_in_dim %cst_10, dims = [] : (tensor<f32>) -> tensor<8x32xf32>
    %76 = stablehlo.subtract %75, %74 : tensor<8x32xf32>
    %77 = stablehlo.dot_general %72#3, %74, contracting_dims = [0] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<8x32xf32>) -> tensor<16x32xf32>
    %78 = stablehlo.transpose %77, dims = [1, 0] : (tensor<16x32xf32>) -> tensor<32x16xf32>
    %79 = stablehlo.dot_general %72#3, %72#1, contracting_dims = [1] x [1], precision = [DEFAULT, DEFAULT] : (tensor<8x16xf32>, tensor<32x16xf32>) -> tensor<8x32xf32>
    %80 = stablehlo.multiply %79, %76 : tensor<8x32xf32>
    %81 = stablehlo.multiply %80, %74 : tensor<8x32xf32>
    %82 = stablehlo.add %80, %81 : tensor<8x32xf32>
    %83 = stablehlo.dot_general %82, %72#0, contracting_dims = [0] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x32xf32>, tensor<8x16xf32>) -> tensor<32x16xf32>
    %84 = stablehlo.transpose %83, dims = [1, 0] : (tensor<32x16xf32>) -> tensor<16x32xf32>
    %85 = stablehlo.broadcast_in_dim %84, dims = [1, 2] : (tensor<16x32xf32>) -> tensor<1x16x32xf32>
    %cst_11 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %86 = stablehlo.pad %85, %cst_11, low = [0, 0, 0], high = [2, 0, 0], interior = [0, 0, 0] : (tensor<1x16x32xf32>, tensor<f32>) -> tensor<3x16x32xf32>
    %87 = stablehlo.add %68, %86 : tensor<3x16x32xf32>
    %88 = stablehlo.broadcast_in_dim %78, dims = [1, 2] : (tensor<32x16xf32>) -> tensor<1x32x16xf32>
    %cst_12 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %89 = stablehlo.pad %88, %cst_12, low = [0, 0, 0], high = [2, 0, 0], interior = [0, 0, 0] : (tensor<1x32x16xf32>, tensor<f32>) -> tensor<3x32x16xf32>
    %90 = stablehlo.add %71, %89 : tensor<3x32x16xf32>
    %cst_13 = stablehlo.constant dense<1.000000e-01> : tensor<f32>
    %91 = stablehlo.broadcast_in_dim %cst_13, dims = [] : (tensor<f32>) -> tensor<3x32x16xf32>
    %92 = stablehlo.multiply %91, %90 : tensor<3x32x16xf32>
    %93 = stablehlo.subtract %arg0, %92 : tensor<3x32x16xf32>
    %cst_14 = stablehlo.constant dense<1.000000e-01> : tensor<f32>
    %94 = stablehlo.broadcast_in_dim %cst_14, dims = [] : (tensor<f32>) -> tensor<3x16x32xf32>
    %95 = stablehlo.multiply %94, %87 : tensor<3x16x32xf32>
    %96 = stablehlo.subtract %arg1, %95 : tensor<3x16x32xf32>
    return %93, %96, %28 : tensor<3x32x16xf32>, tensor<3x16x32xf32>, tensor<f32>
  }
}
