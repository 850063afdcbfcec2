# yaml-language-server: $schema=schema.json
# As it stands this runs anywhere, on the stub. On a machine with an NPU and CANN, remove `runtime: stub`.
model: microsoft/resnet-50
backend: ascend
device: npu
precision: fp16
batch_size: 4
shapes:
  pixel_values: {min: [1, 3, 224, 224], max: [4, 3, 224, 224]}
backend_options:
  ascend:
    runtime: stub
    batch_gears: [1, 2, 3, 4]
