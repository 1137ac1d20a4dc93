# A detector from few labels and many unlabelled frames. `mmood init detect` writes this file for your data.
# Edit the values at the top; everything below follows from them.

# Labels: a COCO or BDD100K file, or a YOLO or Pascal VOC folder.
labelled = "data/bdd100k/labels/bdd100k_labels_images_train.json"
images = "data/bdd100k/images/100k/train"
fraction = 0.005  # The share of those frames whose labels are used.
unlabelled = ["data/bdd100k/images/100k/train"]  # Labelled and validation frames are left out. [] trains supervised.
val = "data/bdd100k/labels/bdd100k_labels_images_val.json"
val_images = "data/bdd100k/images/100k/val"
classes = ["person", "rider", "car", "truck", "bus", "motor", "bike", "traffic light", "traffic sign"]
category_ids = [1, 2, 3, 4, 5, 7, 8, 9, 10]  # Of `classes`, in the files that `mmood predict` writes.
unknown = []  # Classes that training never sees.

size = (512, 288)  # Frames are fitted into this, whichever way up they are.
crop = 0.6  # The student sees this share of a frame's width and height.
iters = 3600
burn_in = 600  # Steps on labels alone, before the teacher teaches.
batch = dict(burn_in=8, labelled=2, unlabelled=3)  # Frames a step, on each GPU.
lr = 0.001
workers = 1
load_from = None

backbone = dict(
    type="ResNet",
    depth=18,
    frozen_stages=1,
    norm_cfg=dict(type="BN", requires_grad=False),
    init_cfg=dict(type="Pretrained", checkpoint="hf://timm/resnet18.a1_in1k"),
)
channels = [64, 128, 256, 512]  # Of the backbone's four stages.
width = 64  # Of the neck and the head.
detector = dict(
    type="FCOS",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=backbone,
    neck=dict(type="FPN", in_channels=channels, out_channels=width, num_outs=4, norm_cfg=dict(type="BN")),
    bbox_head=dict(
        type="UncertaintyFCOSHead",
        num_classes=len(classes),
        in_channels=width,
        feat_channels=width,
        stacked_convs=2,
        norm_cfg=dict(type="GN", num_groups=8),
        strides=(4, 8, 16, 32),
        regress_ranges=((-1, 24), (24, 48), (48, 96), (96, 1e8)),
        center_sampling=True,
        quality="iou",
        loss_cls=dict(type="ClassWeightedFocalLoss", use_sigmoid=True, min_weight=1.0, max_weight=3.0),
    ),
    test_cfg=dict(
        nms_pre=1000, min_bbox_size=0, score_thr=0.03, nms=dict(type="nms", iou_threshold=0.6), max_per_img=100
    ),
)
model = dict(
    type="UnbiasedTeacherV2",
    detector=detector,
    decoding=dict(quality=True, nms_iou=0.4, vote_iou=0.6),
    threshold=dict(type="AdaptiveThresholds", keep=0.4, doubt=1.5),
    trusted_boxes=150,  # A class with fewer labelled boxes learns less from the teacher, in proportion.
    unsup_weight=1.0,
    unsup_box_weight=1.0,
    regress_pseudo_boxes=True,
    labelled_views=["strong"],
    unlabelled_views=2,
    strong=dict(zoom=(0.7, 1.5), crop=crop, focus=0.7, hue=0.05, grey=0.1, blur=0.3, blur_sigma=(0.1, 1.2), erase=[]),
    harder=dict(zoom=(0.55, 1.7), strength=0.6, grey=0.2, mix=0.5),
)

labelled_pipeline = [
    dict(type="LoadAnnotations"),
    dict(type="LoadFrame", scale=size, cache_mb=256),
    dict(type="BBoxCopyPaste"),
    dict(type="PackDetInputs", meta_keys=["num_pasted"]),
]
unlabelled_pipeline = [
    dict(type="LoadFrame", scale=size),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs", meta_keys=[]),
]
test_pipeline = [
    dict(type="LoadFrame"),
    dict(type="Resize", scale=size, keep_ratio=True, interpolation="area"),
    dict(type="LoadAnnotations"),
    dict(type="PackDetInputs", meta_keys=["img_id", "img_path", "ori_shape", "img_shape", "scale_factor"]),
]
common = dict(type="BoxDataset", metainfo=dict(classes=classes, category_ids=category_ids), unknown=unknown)
val_set = dict(common, ann_file=val, data_prefix=dict(img=val_images), test_mode=True, pipeline=test_pipeline)
train_dataloader = dict(
    dataset=dict(
        type="SemiSupervisedDataset",
        labelled=dict(
            common,
            ann_file=labelled,
            data_prefix=dict(img=images),
            fraction=fraction,
            seed=0,
            pipeline=labelled_pipeline,
        ),
        unlabelled=dict(type="UnlabelledImages", folders=unlabelled, pipeline=unlabelled_pipeline)
        if unlabelled
        else None,
        held_out=val_set,
    ),
    batch_size=batch["burn_in"],
    sampler=dict(type="InfiniteSampler"),
    batch_sampler=dict(
        type="BurnInBatchSampler", burn_in=burn_in, labelled=batch["labelled"], unlabelled=batch["unlabelled"]
    ),
    collate_fn=dict(type="collate_frames"),
    num_workers=workers,
    pin_memory=True,
)
val_dataloader = dict(
    dataset=val_set, batch_size=4, num_workers=workers, sampler=dict(type="DefaultSampler", shuffle=False)
)
val_evaluator = dict(type="BoxAPMetric")
test_dataloader = val_dataloader
test_evaluator = val_evaluator

train_cfg = dict(type="ResumableIterLoop", max_iters=iters, val_interval=max(iters // 4, 1))
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
optim_wrapper = dict(
    type="AutoOptimWrapper",
    optimizer=dict(type="AdamW", lr=lr, weight_decay=0.05),
    paramwise_cfg=dict(
        bypass_duplicate=True, norm_decay_mult=0, bias_decay_mult=0, custom_keys=dict(backbone=dict(lr_mult=0.3))
    ),
    clip_grad=dict(max_norm=5),
)
param_scheduler = [dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=min(40, iters // 10 + 2))]

custom_imports = dict(imports=["mmood.plugins"])
default_scope = "mmdet"
runner_type = "OODRunner"
custom_hooks = [dict(type="ClassCountsHook"), dict(type="EMATeacherHook"), dict(type="PseudoLabelHook")]
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=200, max_keep_ckpts=2, save_best="coco/bbox_mAP"),
)
log_processor = dict(by_epoch=False, window_size=50)
randomness = dict(seed=0)
