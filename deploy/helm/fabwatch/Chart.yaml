apiVersion: v2
name: fabwatch
description: Link health for GPU cluster fabrics
type: application
version: 0.1.0
appVersion: 0.1.0
