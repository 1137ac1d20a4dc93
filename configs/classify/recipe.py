# A joint class x rotation classifier, which also detects OOD images. Train it with: mmood train THIS_FILE
custom_imports = dict(imports=["mmood.plugins"])

# The images. `test_set` is only reported on: it selects nothing.
train_set = dict(source="cifar10:train")
test_set = dict(source="cifar10:test", ood=dict(cifar100="cifar100:test", svhn="svhn:test"))
classes = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
size = (32, 32)
channels = 3
pixels = dict(mean=[125.3, 123.0, 113.9], std=[63.0, 62.1, 66.7])

# The network and its schedule. More epochs give a better model.
network = dict(backbone=dict(type="SmallNet", widths=(64, 256, 256), in_channels=channels))
features = 256
epochs = 14
batch_size = 256  # On each GPU.
gpus = 1
optimizer = dict(type="SGD", lr=0.4, momentum=0.85, nesterov=True, weight_decay=1.3e-3)
faster = {"shift.bias": dict(lr_mult=64, decay_mult=1 / 64)}  # Parameters that need a higher rate, by name.

model = dict(
    type="FusedRotationClassifier",
    upright=0.7 if len(classes) > 20 else 0.4,  # The share of training images that are not given a random rotation.
    # Turn `flip` off if a mirrored image is not a valid one, as with text.
    data_preprocessor=dict(type="BatchPreprocessor", shift=min(size) // 16, flip=True, **pixels),
    head=dict(
        type="JointRotationHead",
        num_classes=len(classes),
        in_channels=features,
        **(dict(class_weight=1.0) if len(classes) > 20 else {}),  # Many classes need a loss of their own.
        loss=dict(type="SmoothCrossEntropyLoss", label_smoothing=0.2),
    ),
    **network,
)

images = dict(type="ImageSet", classes=classes, size=size, channels=channels)
loader = dict(num_workers=0, persistent_workers=False, collate_fn=dict(type="whole_batch"))
train_dataloader = dict(
    dataset=dict(images, **train_set),
    sampler=dict(type="DefaultSampler"),
    batch_size=batch_size,
    drop_last=True,
    **loader,
)
val_dataloader = dict(
    dataset=dict(images, **test_set), sampler=dict(type="DefaultSampler", shuffle=False), batch_size=32, **loader
)
test_dataloader = val_dataloader
val_evaluator = dict(type="OODMetric")
test_evaluator = val_evaluator

optim_wrapper = dict(
    type="AutoOptimWrapper",  # Mixed precision where the hardware has it; dtype="float32" turns it off.
    optimizer=optimizer,
    paramwise_cfg=dict(custom_keys=faster),
)
param_scheduler = dict(type="TriangularLR", by_epoch=False)
auto_scale_lr = dict(base_batch_size=batch_size * gpus)
train_cfg = dict(by_epoch=True, max_epochs=epochs, val_interval=epochs)
val_cfg = dict()
test_cfg = dict()

runner_type = "OODRunner"
default_scope = "mmpretrain"
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, ignore_last=False),
    checkpoint=dict(type="CheckpointHook", interval=1, max_keep_ckpts=2),
)
custom_hooks = [dict(type="CheckSetsHook"), dict(type="FitHook", max_images=10000, batch_size=32)]
env_cfg = dict(cudnn_benchmark=True, dist_cfg=dict(backend="nccl"))
randomness = dict(seed=0)
