<!-- A 4 kg quadruped with three position servos per leg. Only its feet collide, and only with the floor. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast" iterations="8" ls_iterations="8"/>
  <visual>
    <global azimuth="130" elevation="-18"/>
    <headlight ambient="0.5 0.5 0.5" diffuse="0.3 0.3 0.3" specular="0 0 0"/>
  </visual>

  <default>
    <joint axis="0 1 0" armature="0.005" damping="0.02"/>
    <geom contype="0" conaffinity="0" friction="0.9" rgba="0.25 0.27 0.3 1"/>
    <position kp="20" kv="0.5" forcerange="-6 6" inheritrange="1"/>
    <default class="roll"><joint axis="1 0 0" range="-0.7 0.7"/></default>
    <default class="hip"><joint range="-0.5 2"/></default>
    <default class="knee"><joint range="-2.5 -0.4"/></default>
    <default class="thigh"><geom type="capsule" fromto="0 0 0 0 0 -0.12" size="0.018" mass="0.2"/></default>
    <default class="calf"><geom type="capsule" fromto="0 0 0 0 0 -0.12" size="0.01" mass="0.07"/></default>
    <default class="foot"><geom pos="0 0 -0.12" size="0.018" mass="0.03" contype="1" rgba="0.9 0.45 0.1 1"/></default>
  </default>

  <asset>
    <texture type="skybox" builtin="flat" rgb1="0.95 0.95 0.95" rgb2="0.95 0.95 0.95" width="8" height="48"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.9 0.9 0.9" rgb2="0.78 0.8 0.83" width="256" height="256"/>
    <material name="tiles" texture="tiles" texrepeat="3 3" texuniform="true"/>
  </asset>

  <worldbody>
    <light directional="true" pos="0 0 3" dir="0.2 0.3 -1" diffuse="0.4 0.4 0.4" castshadow="false"/>
    <geom name="floor" type="plane" size="0 0 0.1" conaffinity="1" material="tiles" rgba="1 1 1 1"/>
    <site name="origin" group="3"/>
    <body name="torso" pos="0 0 0.26">
      <freejoint name="base"/>
      <site name="imu" group="3"/>
      <geom type="box" size="0.16 0.08 0.03" mass="2.7" rgba="0.9 0.45 0.1 1"/>
      <geom type="box" pos="0.17 0 0.02" size="0.025 0.035 0.02" mass="0.1"/>
      <body name="front_left_thigh" pos="0.13 0.1 0">
        <joint name="front_left_roll" class="roll"/>
        <joint name="front_left_hip" class="hip"/>
        <geom class="thigh"/>
        <body name="front_left_calf" pos="0 0 -0.12">
          <joint name="front_left_knee" class="knee"/>
          <geom class="calf"/>
          <geom name="front_left_foot" class="foot"/>
        </body>
      </body>
      <body name="front_right_thigh" pos="0.13 -0.1 0">
        <joint name="front_right_roll" class="roll"/>
        <joint name="front_right_hip" class="hip"/>
        <geom class="thigh"/>
        <body name="front_right_calf" pos="0 0 -0.12">
          <joint name="front_right_knee" class="knee"/>
          <geom class="calf"/>
          <geom name="front_right_foot" class="foot"/>
        </body>
      </body>
      <body name="rear_left_thigh" pos="-0.13 0.1 0">
        <joint name="rear_left_roll" class="roll"/>
        <joint name="rear_left_hip" class="hip"/>
        <geom class="thigh"/>
        <body name="rear_left_calf" pos="0 0 -0.12">
          <joint name="rear_left_knee" class="knee"/>
          <geom class="calf"/>
          <geom name="rear_left_foot" class="foot"/>
        </body>
      </body>
      <body name="rear_right_thigh" pos="-0.13 -0.1 0">
        <joint name="rear_right_roll" class="roll"/>
        <joint name="rear_right_hip" class="hip"/>
        <geom class="thigh"/>
        <body name="rear_right_calf" pos="0 0 -0.12">
          <joint name="rear_right_knee" class="knee"/>
          <geom class="calf"/>
          <geom name="rear_right_foot" class="foot"/>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position name="front_left_roll" joint="front_left_roll"/>
    <position name="front_left_hip" joint="front_left_hip"/>
    <position name="front_left_knee" joint="front_left_knee"/>
    <position name="front_right_roll" joint="front_right_roll"/>
    <position name="front_right_hip" joint="front_right_hip"/>
    <position name="front_right_knee" joint="front_right_knee"/>
    <position name="rear_left_roll" joint="rear_left_roll"/>
    <position name="rear_left_hip" joint="rear_left_hip"/>
    <position name="rear_left_knee" joint="rear_left_knee"/>
    <position name="rear_right_roll" joint="rear_right_roll"/>
    <position name="rear_right_hip" joint="rear_right_hip"/>
    <position name="rear_right_knee" joint="rear_right_knee"/>
  </actuator>

  <sensor>
    <gyro name="angular_velocity" site="imu"/>
    <framezaxis name="up" objtype="site" objname="origin" reftype="site" refname="imu"/>
    <velocimeter name="linear_velocity" site="imu"/>
    <framepos objtype="geom" objname="front_left_foot" reftype="site" refname="imu"/>
    <framepos objtype="geom" objname="front_right_foot" reftype="site" refname="imu"/>
    <framepos objtype="geom" objname="rear_left_foot" reftype="site" refname="imu"/>
    <framepos objtype="geom" objname="rear_right_foot" reftype="site" refname="imu"/>
  </sensor>

  <keyframe>
    <key name="home" qpos="0 0 0.2  1 0 0 0  0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4"
         ctrl="0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4  0 0.7 -1.4"/>
  </keyframe>
</mujoco>
